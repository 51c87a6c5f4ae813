"""Frozen weights in fewer bytes, trained ones in half precision, and as many replicas as fit."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import zo_fed
from tests import oracles
from tests.commands import call, finish, losses
from tests.engines import Bench, random_batch
from tests.models import save_tiny, tiny_model
from tests.specs import direction_keys, spec_of
from zo_fed.config.local import Local
from zo_fed.engine.hardware import CPU, Hardware
from zo_fed.engine.memory import cgroup_limits, release_pages
from zo_fed.engine.quantized import Nf4Matrix
from zo_fed.engine.rounded import REBUILT_EVERY
from zo_fed.engine.storage import _homes
from zo_fed.errors import InputError
from zo_fed.models.loading import load_tokenizer
from zo_fed.models.pins import fingerprint
from zo_fed.participant.footprint import replica_devices
from zo_fed.participant.replica import Replica
from zo_fed.zo.update import Trajectory

NO_ROOM = {CPU: 1}


@pytest.mark.parametrize("case", ["opt", "gpt2", "gemma3"])
@pytest.mark.parametrize(
    ("storage", "error"), [("float16", 1e-3), ("bfloat16", 4e-3), ("int8", 0.02), ("nf4", 0.12)]
)
def test_a_frozen_base_computes_what_the_stock_model_does_on_its_values(case, storage, error):
    model, batch = tiny_model(case, hidden_size=64), random_batch(answers=None, reads=2)
    bench = Bench(
        model, only="ln_" if case == "gpt2" else "norm.", storage=storage, int8=storage == "int8"
    )
    held = {name: bench.weights.read(name).float() for name in bench.weights.compact}
    assert held.keys() == {name for name, p in model.named_parameters() if p.dim() == 2}
    assert held.keys().isdisjoint(bench.weights.exact)
    for name, weight in held.items():
        assert 0 < (weight - model.get_parameter(name)).norm() < error * weight.norm()
    expected = oracles.stock_losses(model, batch, held).detach()
    np.testing.assert_allclose(bench.engine.outcomes(batch, None)[0, 0], expected, atol=2e-3)


def test_a_matrix_quantised_in_parts_equals_one_quantised_whole():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(1030, 1024)
    whole = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert Nf4Matrix(weight, torch.device("cpu")).dense(torch.float32).equal(whole)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "mixed", "mislabelled"])
@pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
def test_no_precision_changes_the_fingerprint_or_a_trained_tensor(stored, storage):
    folder = save_tiny("model")
    tensors = load_file(file := Path(folder, "model.safetensors"))
    rounded = {"float32": [], "mixed": sorted(tensors)[:-9]}.get(stored, tensors)
    save_file(tensors | {n: tensors[n].bfloat16() for n in rounded}, "new", {"format": "pt"})
    shutil.move("new", file)
    if stored == "mislabelled":
        config = Path(folder, "config.json")
        config.write_text(config.read_text().replace("float32", "float16"))
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    spec = spec_of(large_model=folder, dataset="demo", trainable="fc1")
    replica = Replica(spec, Hardware(storage=storage))
    assert replica.learner.pins["weights"] == fingerprint(stock, load_tokenizer(folder))
    for name, tensor in replica.trained("").items():
        assert torch.equal(tensor, stock.get_parameter(name))


def test_released_pages_leave_memory_and_keep_their_values():
    own = torch.arange(2**23, dtype=torch.float32)
    save_file({"values": own}, "file")
    mapped = load_file("file")["values"]
    assert mapped.equal(own)
    before = psutil.Process().memory_info().rss
    for tensor in (own, mapped):
        release_pages(tensor)
    assert before - psutil.Process().memory_info().rss > 0.8 * mapped.nbytes
    assert mapped.equal(own)
    assert own.equal(torch.arange(2**23, dtype=torch.float32))


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_rounded_weights_follow_steps_far_below_their_resolution(storage, family):
    """Each step is a twentieth of a gap between two values, and all go the same way."""
    model, name = tiny_model(num_hidden_layers=1), "model.decoder.layers.0.fc1.weight"
    exact, rounded = Bench(model, family), Bench(model, family, storage=storage, memory=NO_ROOM)
    dtype, base = getattr(torch, storage), model.get_parameter(name).detach()
    length, rebuilds = float(base.abs().mean()) * torch.finfo(dtype).eps / 20, 0
    for _ in range(3 * REBUILT_EVERY):
        step = Trajectory(0, 0.5).step(direction_keys(0, 1, 0, 1), np.ones(1), length)
        before = rounded.weights.read(name).double(), exact.weights.read(name).double()
        for bench in (exact, rounded):
            bench.weights.advance(step, bench.space)
        held, true = rounded.weights.read(name), exact.weights.read(name)
        assert held.dtype == dtype
        assert (held - true).norm() < 6 * (true.to(dtype) - true).norm()
        if (held == true.to(dtype)).float().mean() > 0.99:
            rebuilds += 1
        else:  # rounding to the nearest would not move at all
            moved, wanted = (held - before[0]).flatten(), (true - before[1]).flatten()
            assert moved @ wanted / (wanted @ wanted) > 0.3
    assert rebuilds == 3


def test_rounded_weights_refuse_what_needs_float32():
    bench = Bench(tiny_model(), storage="bfloat16", memory=NO_ROOM)
    with pytest.raises(InputError, match="needs the trained tensors in float32"):
        bench.weights.fork(bench.trained)
    with pytest.raises(InputError, match="Train fewer"):
        Bench(tiny_model(), storage="int8", memory=NO_ROOM)


def test_a_run_without_room_for_float32_trains_alike_and_exports_exactly(tiny, capsys):
    options = {"large_model": tiny, "dataset": "demo", "iterations": 6, "lr": 0.002, "mu": 0.02}
    options |= {"model_dtype": "float16", "local_update_steps": 2, "device": "cpu"}
    small = zo_fed.simulate(max_memory=0.1, **options)
    assert "kept in half precision" in capsys.readouterr().out
    large = zo_fed.simulate(**options)
    assert "kept in half precision" not in capsys.readouterr().out
    assert losses(small.folder) == pytest.approx(losses(large.folder), abs=0.02)
    one, other, base = (
        torch.cat([p.flatten() for p in zo_fed.load_model(*where).parameters()])
        for where in ([small], [large], [large, 0])
    )
    assert (one - other).norm() < 0.2 * (other - base).norm()
    with pytest.raises(InputError, match="momentum, Adam or a preconditioner needs"):
        zo_fed.simulate(max_memory=0.1, momentum=0.9, **options)


@pytest.mark.parametrize("options", ["--lora --lr=0.02 --model-dtype=nf4", "--method=fast"])
def test_a_quantised_base_trains_and_exports(tiny, options):
    run = f"--large-model={tiny} --dataset=demo --iterations=4 --model-dtype=int8 {options}"
    assert call("simulate", *run.split(), "--output-dir=run") == 0
    assert call("export", "run", "out", "--model-dtype=int8") == 2
    assert call("export", "run", "out") == 0
    tuned, base = (zo_fed.load_model("run", n).state_dict() for n in (4, 0))
    assert 0 < sum(not tuned[name].equal(base[name]) for name in base) < len(base) / 2


def test_several_devices_take_the_weights_in_order_by_their_memory():
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    parameters = {name: torch.empty(10) for name in "abcd"}
    homes = _homes(parameters, Hardware(first, memory={first: 1, second: 3}))
    assert list(homes.values()) == [first, second, second, second]


def test_the_limits_of_both_versions_of_cgroups_are_found(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/job/step\n1:cpu:/job\n0::/pod/own\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "7\n",
        "sys/fs/cgroup/pod/own/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_limits(tmp_path)) == [5, 7]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 3),
        ({"optimizer": "adam"}, 1),
        ({"lora": True, "model_dtype": "bfloat16"}, 5),
        ({"lora": True, "model_dtype": "int8"}, 8),
    ],
)
def test_replicas_are_counted_from_the_config_alone(options, count, monkeypatch):
    """opt-1.3b has 5.3 GB in float32, and a process 0.8 GB of its own."""
    monkeypatch.setattr("zo_fed.engine.hardware.capacity", lambda _: 10**12)
    monkeypatch.setattr("zo_fed.participant.footprint.free_on_host", lambda: 10**12)
    sizes = {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24}
    type(tiny_model().config)(**sizes, num_attention_heads=32).save_pretrained("model")
    local = Local(device="cpu", max_memory=20, threads=1)
    assert replica_devices(spec_of(large_model="model", **options), local, 5001) == ["cpu"] * count


@pytest.mark.parametrize(("memory", "processes"), [(1, "1 process"), (2.7, "3 processes")])
def test_fewer_replicas_serve_all_clients_to_the_same_result(
    start, flags, simulated, memory, processes
):
    finish(start("run", *flags, f"--max-memory={memory}", "--output-dir=run"))
    assert f"Starting {processes} for 4 participants" in Path("run/logs/master.log").read_text()
    assert losses("run") == pytest.approx(losses(simulated), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"optimizer": "adam"}, {"method": "hiso", "momentum": 0.5}], ids=str
)
def test_a_restart_takes_up_a_snapshot_and_reaches_the_same_weights(tiny, options, monkeypatch):
    monkeypatch.setattr("zo_fed.participant.snapshots.REPLAY_SECONDS", 0)
    monkeypatch.setattr("zo_fed.participant.snapshots._TIMES_THE_WRITING", 0)
    options = options | {"large_model": tiny, "dataset": "demo", "lr": 1e-3, "quiet": True}
    options |= {"iterations": 6, "eval_iterations": 0}
    whole, queue, applied = zo_fed.simulate(**options), Replica.queue, []
    assert not (whole.folder / "snapshots").exists()

    def interrupted_once(replica, entries):
        applied.extend(entry.round for entry in entries)
        if applied == [1, 2, 3, 4]:
            raise KeyboardInterrupt
        queue(replica, entries)

    monkeypatch.setattr(Replica, "queue", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        zo_fed.simulate(output_dir="run", **options)
    resumed = zo_fed.simulate(output_dir="run", **options)
    assert applied == [1, 2, 3, 4, 4, 5, 6]
    assert losses(resumed.folder) == losses(whole.folder)
