"""The code that a GPU runs. Tests marked `gpu` need one; the others run its path on the CPU."""

import os

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import zo_fed
from benchmarks.traffic import OnDevice
from tests.commands import ROOT, call, finish, losses
from tests.engines import KEYS, LENGTHS, Bench, linear_layers, random_batch
from tests.models import tiny_model
from tests.samples import write_official
from tests.specs import direction_keys
from zo_fed.config.local import Local
from zo_fed.engine.hardware import CPU, choose_hardware
from zo_fed.engine.sketch import sketch
from zo_fed.errors import InputError
from zo_fed.zo.sketches import find_drifted
from zo_fed.zo.update import Trajectory

CUDA = torch.device("cuda")
STEP = Trajectory(0.9, 0.1).step(KEYS, np.array([1, -2, 3.0]) / 3, 0.01)


@pytest.mark.parametrize("case", ["opt-350m", "gpt2", "gemma3"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
@pytest.mark.parametrize("isolated", [False, True])
def test_a_step_stays_on_its_device_and_waits_for_it_once(case, family, isolated):
    bench = Bench(
        tiny_model(case),
        family,
        isolated=isolated,
        device=torch.device("meta"),
        dtype=torch.float16,
        batched=True,
        budget=2**16,
    )
    with OnDevice() as mode:
        bench.weights.advance(STEP, bench.space)
        measured = bench.losses(random_batch(), moved=STEP.change)
    assert (measured.shape, mode.waits) == ((3, 7), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_the_general_engine_gives_the_cpus_losses(family):
    model, batch = tiny_model("llama"), random_batch()
    on_gpu = Bench(model, family, packs=False, device=CUDA, batched=True)
    np.testing.assert_allclose(on_gpu.losses(batch), Bench(model, family).losses(batch), atol=1e-4)


@pytest.mark.parametrize(("case", "family"), [("opt", "gaussian"), ("llama", "lowrank")])
def test_one_compiled_graph_serves_other_batches_and_directions(monkeypatch, case, family):
    counter, compile = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile(function, backend=counter, fullgraph=True)
    )
    torch.compiler.reset()
    model = tiny_model(case, num_hidden_layers=1)
    plain, compiled = Bench(model, family), Bench(model, family, batched=True, compile=True)
    for round, lengths in enumerate([(9, 3, 12), (4, 15, 2), (7, 7, 7)]):
        probes = random_batch(lengths, seed=round), direction_keys(0, round, 0, 3), LENGTHS
        np.testing.assert_allclose(compiled.losses(*probes), plain.losses(*probes), atol=2e-5)
        for bench in (plain, compiled):
            bench.weights.advance(STEP, bench.space)
    assert counter.frame_count == 1


def test_a_driver_that_is_too_old_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_hardware("float32", Local(device="auto")).device == CPU
    assert "driver is probably too old" in caplog.text
    with pytest.raises(InputError, match=r"--device=cuda, but .* update it"):
        choose_hardware("float32", Local(device="cuda"))


def test_mps_is_named_as_its_tensors_name_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_hardware("float32", Local(device="mps")).device == torch.device("mps:0")


def test_a_run_computes_without_tf32_and_gives_its_caller_the_settings_back(tiny, monkeypatch):
    def settings():
        return (
            torch.backends.cudnn.conv.fp32_precision,
            torch.backends.cuda.matmul.fp32_precision,
            torch.get_num_threads(),
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            dict(os.environ),
        )

    def loss(output, target):
        during.add(settings()[:2])
        return output.square().mean()

    monkeypatch.setattr("zo_fed.launch.memory.ctypes", None)  # so that mallopt would raise
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    before, during = settings(), set()
    options = {"iterations": 1, "lr": 0.01, "threads": 2, "device": "cpu", "quiet": True}
    try:
        zo_fed.train(torch.nn.Linear(1, 1), loss, [(torch.ones(1), 0)] * 9, **options)
        zo_fed.load_model(zo_fed.simulate(dataset="demo", large_model=tiny, **options))
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert during
    assert not any("tf32" in precisions for precisions in during)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["opt", "opt-350m", "gpt2", "llama", "gemma3"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
@pytest.mark.parametrize(
    ("mode", "tolerance"),
    [
        ({"batched": True}, 1e-4),
        ({"batched": True, "dtype": torch.float16}, 1e-2),
        ({"batched": True, "dtype": torch.bfloat16}, 1e-1),
        ({"batched": True, "fused": True}, 1e-4),
        ({"batched": True, "fused": True, "dtype": torch.float16}, 1e-2),
    ],
)
def test_a_gpu_measures_what_the_cpu_does(case, family, mode, tolerance):
    model = tiny_model(case)
    measured = (
        bench.losses(random_batch())
        for bench in (Bench(model, family, device=CUDA, **mode), Bench(model, family))
    )
    np.testing.assert_allclose(*measured, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["opt", "gpt2", "gemma3"])
def test_a_gpu_measures_the_factors_that_the_cpu_does(case):
    model, batch = tiny_model(case), random_batch(answers=None, reads=3)
    benches = Bench(model, device=CUDA, batched=True), Bench(model)
    on_gpu, on_cpu = (bench.factors(batch, linear_layers(model), mu=0.01) for bench in benches)
    for one, other in zip(on_gpu.layers, on_cpu.layers, strict=True):
        np.testing.assert_allclose(one.slopes, other.slopes, atol=0.02 * abs(other.slopes).max())


@pytest.mark.gpu
def test_cuda_graphs_measure_what_the_cpu_does():
    model = tiny_model()
    plain, compiled = Bench(model), Bench(model, device=CUDA, batched=True, compile=True)
    for round in range(5):
        probes = random_batch(seed=round), direction_keys(0, round, 0, 3), LENGTHS
        np.testing.assert_allclose(compiled.losses(*probes), plain.losses(*probes), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gaussian", "rademacher", "lowrank"])
@pytest.mark.parametrize("count", [5, 2000])
@pytest.mark.parametrize("fused", [False, True])
def test_a_gpu_replays_to_the_cpus_weights(family, count, fused):
    model, keys = tiny_model(), direction_keys(0, 1, 0, count)
    gpu, cpu = Bench(model, family, device=CUDA, fused=fused), Bench(model, family)
    for bench in (gpu, cpu):
        for start in (STEP, Trajectory(0, 0.1)):
            bench.weights.advance(start.step(keys, np.ones(count) / count, 0.1), bench.space)
    torch.testing.assert_close(gpu.weights.exact, cpu.weights.exact, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "piece",
    [
        "--dataset=copa --optimizer=adam",
        "--dataset=squad --method=hiso --max-new-tokens=4",
        "--dataset=cb --lora",
        "--dataset=cb --lora --model-dtype=int8",
        "--dataset=cb --method=fedadam",
        f"--dataset=rings --plugin={ROOT}/examples/own_model.py",
    ],
)
def test_tasks_and_pieces_on_a_gpu_equal_the_cpus(reader, tmp_path, piece):
    task = piece.split()[0].partition("=")[2]
    write_official("cb" if task == "rings" else task, tmp_path / "data")
    run = [
        *piece.split(),
        "--large-model",
        reader,
        "--data-dir=data",
        "--iterations=3",
        "--lr=1e-4",
    ]
    for device in ("cuda", "cpu"):
        assert call("simulate", *run, "--mu=0.01", "--device", device, "--output-dir", device) == 0
    assert losses("cuda") == pytest.approx(losses("cpu"), abs=1e-2 if "int8" in piece else 1e-3)


@pytest.mark.gpu
def test_replicas_on_a_gpu_and_a_cpu_agree():
    model = tiny_model(hidden_size=1024, ffn_dim=8192)
    benches = Bench(model, device=CUDA), Bench(model)
    sketches = [sketch(list(bench.weights.exact.values()), 1) for bench in benches]
    assert find_drifted(sketches, [False, False], steps=0) == []


@pytest.mark.gpu
def test_a_run_on_a_gpu_equals_the_cpus_simulation(start, flags, simulated):
    finish(start("run", *flags, "--device=auto", "--output-dir=run"))
    assert losses("run") == pytest.approx(losses(simulated), abs=1e-3)
    assert call("export", "run", "out", "--device=cuda") == 0
