from functools import reduce

import numpy as np
import pytest
import torch

from tests.engines import KEYS, Bench, linear_layers, random_batch
from tests.models import tiny_model
from tests.specs import direction_keys, spec_of
from zo_fed.config.local import Local
from zo_fed.engine.hardware import choose_hardware
from zo_fed.engine.sketch import sketch
from zo_fed.models.loading import load_model, load_tokenizer
from zo_fed.tasks.shares import Shares
from zo_fed.zo.estimators import forward
from zo_fed.zo.sketches import find_drifted
from zo_fed.zo.update import Trajectory

HALVES = [torch.float16, torch.bfloat16]


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors.values()])


@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8", "nf4"])
def test_small_steps_survive_any_precision(storage):
    bench = Bench(tiny_model(), storage=storage)
    start, expected = flat(bench.weights.exact), 0
    for round in range(200):
        keys = direction_keys(0, round, 0, 1)
        bench.weights.advance(Trajectory(0, 0).step(keys, np.ones(1), 2e-6), bench.space)
        terms = bench.space.terms(keys, np.ones(1))
        expected -= 2e-6 * flat({name: terms.each(name) for name in bench.weights.exact})
    assert (flat(bench.weights.exact) - start - expected).norm() < 0.005 * expected.norm()


def test_decay_far_below_float32s_resolution_is_not_lost():
    with_decay, without = Bench(tiny_model()), Bench(tiny_model())
    start = flat(without.weights.exact)
    for round in range(200):
        for bench, decay in ((with_decay, 1e-3), (without, 0)):
            step = Trajectory(0, decay).step(direction_keys(0, round, 0, 1), np.ones(1), 5e-6)
            bench.weights.advance(step, bench.space)
    shrunk = (
        (flat(without.weights.exact) - flat(with_decay.weights.exact)) @ start / (start @ start)
    )
    assert shrunk == pytest.approx(200 * 5e-6 * 1e-3, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
@pytest.mark.parametrize("batched", [False, True])
def test_measuring_leaves_the_weights_bit_identical(dtype, family, batched):
    model = tiny_model()
    bench = Bench(model, family, dtype=dtype, batched=batched)
    bench.losses(random_batch())
    bench.losses(random_batch(), moved=Trajectory(0.9, 0.1).step(KEYS, np.ones(3), 0.1).change)
    assert torch.equal(flat(bench.weights.exact), flat(dict(model.named_parameters())))


@pytest.mark.parametrize("case", ["opt-350m", "gpt2", "gemma3"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
@pytest.mark.parametrize("mode", [{}, {"batched": True}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_half_precision_is_near_float32_without_being_it(case, family, mode, dtype, tolerance):
    model, batch = tiny_model(case), random_batch()
    half = Bench(model, family, dtype=dtype, **mode).losses(batch)
    assert 1e-5 < np.abs(half - Bench(model, family).losses(batch)).max() < tolerance


def test_a_pretrained_models_slopes_survive_half_precision(pretrained, monkeypatch):
    def as_a_gpu_does(x, weight, bias=None, linear=torch.nn.functional.linear):
        """Half operands, float32 sums, a half result. Many CPUs take minutes for that."""
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)

    monkeypatch.setattr(torch.nn.functional, "linear", as_a_gpu_does)
    model = load_model(pretrained)
    spec = spec_of(dataset="demo", train_batch_size=4)
    batch = Shares(spec, None, load_tokenizer(pretrained)).batch(1, 0, 0)
    slopes = []
    for dtype in (torch.float32, *HALVES):
        bench = Bench(model, dtype=dtype)
        measured = forward(
            lambda *p, b=bench: b.losses(batch, *p), direction_keys(0, 1, 0, 20), 1e-3
        )
        slopes.append(measured[1].mean(axis=1))
    _, float16, bfloat16 = np.corrcoef(slopes)[0]
    assert 0.95 < float16 < 1
    assert 0.8 < bfloat16 < float16


@pytest.mark.parametrize(
    ("mode", "error"),
    [
        ({"dtype": torch.bfloat16}, 0.05),
        ({"dtype": torch.float16}, 0.01),
        ({"int8": True}, 0.1),
    ],
)
@pytest.mark.parametrize(("family", "only"), [("lowrank", ""), ("gaussian", "1.ln_1")])
@pytest.mark.parametrize(("mu", "budget"), [(1e-4, 2**26), (1e-3, 2**16)])
def test_rounding_only_differences_keeps_small_slopes(mode, error, family, only, mu, budget):
    """The small budget divides the probes among passes."""
    model, batch, keys = tiny_model("gpt2"), random_batch(), direction_keys(0, 1, 0, 12)
    rough, exact = (
        forward(lambda *p, b=bench: b.losses(batch, *p), keys, mu * (10 if only else 1))[1]
        for bench in (
            Bench(model, family, only=only, budget=budget, **mode),
            Bench(model, family, only=only),
        )
    )
    assert 0 < np.linalg.norm(rough - exact) < error * np.linalg.norm(exact)


@pytest.mark.parametrize("case", ["opt", "gpt2", "gemma3"])
def test_factored_probes_in_int8_follow_the_weights_and_keep_the_margins(case):
    model, batch = tiny_model(case), random_batch()
    benches = Bench(model, int8_nudges=True), Bench(model)
    for _ in range(2):
        rough, exact = (bench.factors(batch, linear_layers(model), 0.02) for bench in benches)
        assert np.array_equal(rough.margins, exact.margins)
        one, other = (np.array([layer.slopes for layer in f.layers]) for f in (rough, exact))
        assert 0 < np.linalg.norm(one - other) < 0.1 * np.linalg.norm(other)
        for bench in benches:
            bench.weights.advance(Trajectory(0, 0).step(KEYS, np.ones(3), 0.03), bench.space)


def test_a_cpu_without_fast_float16_says_that_it_computes_in_float32(monkeypatch, caplog):
    monkeypatch.setattr("zo_fed.engine.cpu_features.BFLOAT16", True)
    monkeypatch.setattr("zo_fed.engine.cpu_features.FLOAT16", False)
    assert choose_hardware("bfloat16", Local(device="cpu")).dtype == torch.bfloat16
    assert choose_hardware("float16", Local(device="cpu")).dtype == torch.float32
    assert caplog.messages == ["This CPU has no fast float16, so it computes in float32."]


def test_sketches_pass_rounding_and_catch_one_missed_entry():
    model = tiny_model(hidden_size=256, ffn_dim=4096, num_hidden_layers=5)  # read in two turns
    stepwise, folded, lacking = (Bench(model) for _ in range(3))
    steps = [(direction_keys(0, round, 0, 5), np.full(5, 2.0), 5e-6) for round in range(1, 41)]
    for step in steps:
        stepwise.weights.advance(Trajectory(0, 0).step(*step), stepwise.space)
    for bench, own in ((folded, steps), (lacking, steps[1:])):
        whole = reduce(lambda trajectory, step: trajectory.step(*step), own, Trajectory(0, 0))
        bench.weights.advance(whole, bench.space)
    for round in (40, 41):
        sketches = [
            sketch(list(b.weights.exact.values()), round) for b in (stepwise, folded, lacking)
        ]
        assert find_drifted(sketches, [False] * 3, steps=40) == [2]
