"""A client of several processes, and a model on several devices."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from benchmarks.traffic import OnDevice
from tests.commands import call, finish, free_port, lines, losses, wait_until
from tests.engines import Bench, random_batch
from tests.models import tiny_model
from tests.samples import write_official
from tests.specs import slopes_of, stored_entries, stored_spec
from tests.test_devices import STEP
from zo_fed.engine.hardware import CPU, Hardware
from zo_fed.models import pretrained
from zo_fed.participant.replica import Replica

ALONE = ["--num-clients=1", "--num-sample-clients=1", "--eval-iterations=0"]
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--nproc-per-node=2", "--master-port"],
    "accelerate": [
        *("accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port")
    ],
}


@pytest.fixture
def group():
    started = []

    def start(launcher, *arguments):
        command = [*LAUNCHERS[launcher], str(free_port()), "-m", "zo_fed", "client", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(psutil.Popen([sys.executable, "-m", *command], **output))
        return started[-1]

    yield start
    for launcher in started:
        if launcher.poll() is None:
            launcher.terminate()
        launcher.communicate()


def slopes(folder):
    return np.array([[slopes_of(e, step) for step in (0, 1)] for e in stored_entries(folder)])


@pytest.mark.parametrize(
    ("launcher", "piece", "device"),
    [
        ("torchrun", "--dataset=copa --train-batch-size=5", "cpu"),
        ("accelerate", "--dataset=cb --train-batch-size=1", "cpu"),  # one process has no example
        pytest.param("torchrun", "--dataset=cb", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_two_processes_give_one_processs_slopes(
    start, group, flags, reader, launcher, piece, device
):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one CUDA device")
    write_official(piece.split()[0].partition("=")[2], Path("data"))
    run = [*flags, *ALONE, *piece.split(), f"--large-model={reader}", "--iterations=3"]
    port = f"--rpc_master_port={free_port()}"
    master = start("master", *run, port, "--output-dir=run")
    output = finish(group(launcher, port, "--data-dir=data", f"--device={device}"))
    finish(master)
    assert output.count("The run has finished") == 1
    assert call("simulate", *run, "--data-dir=data", "--output-dir=one") == 0
    np.testing.assert_allclose(slopes("run"), slopes("one"), atol=2e-3)
    assert np.abs(slopes("one")).mean() > 0.1
    assert losses("run") == pytest.approx(losses("one"), abs=1e-4)


def test_a_private_group_spends_one_budget_and_ends_when_a_process_dies(start, group, flags):
    port = f"--rpc_master_port={free_port()}"
    private = "--dp-epsilon=8", "--iterations=100000", "--lr=1e-6", "--output-dir=run"
    start("master", *flags, *ALONE, *private, port)
    launcher = group("torchrun", port, "--device=cpu", "--output-dir=own")
    wait_until(lambda: len(lines("run", "round")) > 3)
    assert len(list(Path("own/privacy").glob("*.sqlite"))) == 1
    processes = launcher.children()
    next(each for each in processes if each.environ()["RANK"] == "1").kill()
    launcher.communicate(timeout=60)
    assert launcher.returncode
    assert not any(each.is_running() for each in processes)


def test_only_a_client_runs_as_several_processes(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | {"LOCAL_RANK": "1", "WORLD_SIZE": "2"})
    assert call("simulate") == 2
    assert "only `zo-fed client`" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["opt", "llama"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_a_pass_fetches_weights_that_lie_on_another_device(case, family):
    model = tiny_model(case)
    bench = Bench(model, family, device=torch.device("meta"), batched=True)
    for name, weight in list(model.named_parameters())[::2]:
        elsewhere = weight.data.view(bench.weights.exact[name].shape)
        bench.weights.exact[name] = elsewhere
    with OnDevice():
        measured = bench.losses(random_batch(), moved=STEP.change)
    assert measured.shape == (3, 7)


@pytest.mark.parametrize("rule", ["--momentum=0.5", "--momentum=0 --optimizer=adam"])
def test_entries_reach_each_tensor_on_its_own_device(flags, monkeypatch, rule):
    one_step = "--local-update-steps=1", "--iterations=3", "--output-dir=run"
    assert call("simulate", *flags, *ALONE, *rule.split(), *one_step) == 0
    spec, entries = stored_spec("run"), stored_entries("run")
    whole = Replica(spec, Hardware())

    def with_a_block_elsewhere(model, hardware, weights=pretrained.Weights):
        model.model.decoder.layers[1].to("meta")
        return weights(model, hardware)

    monkeypatch.setattr(pretrained, "Weights", with_a_block_elsewhere)
    monkeypatch.setattr(
        "zo_fed.engine.storage._homes", lambda tensors, _: {n: t.device for n, t in tensors.items()}
    )
    spread = Replica(spec, Hardware())
    with OnDevice():
        for replica in (whole, spread):
            replica.apply(entries)
    here = {name: weight for name, weight in spread.weights.exact.items() if weight.device == CPU}
    assert 0 < len(here) < len(whole.weights.exact)
    torch.testing.assert_close(here, {name: whole.weights.exact[name] for name in here})


@pytest.mark.gpu
def test_a_model_spread_over_the_gpus_trains_as_on_the_cpu(flags, simulated):
    assert call("simulate", *flags, "--device=cuda", "--device-map=auto", "--output-dir=run") == 0
    assert losses("run") == pytest.approx(losses(simulated), abs=1e-3)


def test_a_group_leaves_no_thread_that_could_abort_the_process_as_it_exits():
    Path("member.py").write_text("""
import psutil
from zo_fed.engine.process_group import joining_process_group

before = psutil.Process().num_threads()
with joining_process_group("cpu") as group:
    import transformers.models.opt.modeling_opt
    assert group.gathered(group.agreed(lambda: group.index)) == [0, 0]
    assert psutil.Process().num_threads() > before
assert psutil.Process().num_threads() == before
""")
    launcher = [sys.executable, "-m", *LAUNCHERS["torchrun"], str(free_port()), "member.py"]
    subprocess.run(launcher, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
