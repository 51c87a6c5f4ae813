import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from tests import oracles
from tests.engines import KEYS, LENGTHS, Bench, random_batch
from tests.models import CASES, tiny_model
from tests.specs import direction_keys
from zo_fed.engine.architectures import PACKED_DECODERS, can_pack
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.micro_batches import Sizes, split
from zo_fed.errors import RunError
from zo_fed.zo.estimators import ESTIMATORS
from zo_fed.zo.tables import PERTURBATIONS
from zo_fed.zo.update import Trajectory


def assert_matches_stock(model, batch, family="gaussian", rank=1, **options):
    bench = Bench(model, family, rank, **options)
    expected = []
    for key, length in zip(KEYS, LENGTHS, strict=True):
        z = oracles.directions(key, bench.trained, family, rank)
        expected.append(oracles.stock_losses(model, batch, oracles.moved(bench.trained, z, length)))
    np.testing.assert_allclose(bench.losses(batch), torch.stack(expected), atol=2e-5)
    return torch.stack(expected)


def test_every_supported_architecture_has_a_case():
    assert {kind for kind, _ in CASES.values()} == set(PACKED_DECODERS)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("family", "batched"), [("gaussian", False), ("rademacher", True), ("lowrank", False)]
)
def test_losses_equal_the_stock_forward_on_perturbed_weights(case, family, batched):
    assert_matches_stock(tiny_model(case), random_batch(), family, rank=2, batched=batched)


@pytest.mark.parametrize("case", ["opt-350m", "gpt2", "llama"])
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_a_loss_may_read_several_tokens_over_the_whole_vocabulary(case, family):
    assert_matches_stock(tiny_model(case), random_batch(answers=None, reads=4), family)


@pytest.mark.parametrize("case", ["opt", "opt-350m", "gpt2", "qwen3"])
def test_each_tensor_is_really_perturbed(case):
    model, batch = tiny_model(case, num_hidden_layers=2, init_std=0.2), random_batch(lengths=(9, 6))
    for name, _ in model.named_parameters():
        expected = assert_matches_stock(model, batch, only=name)
        if not name.endswith("k_proj.bias"):  # softmax ignores it
            assert (expected[1:] - expected[0]).abs().max() > 4e-5, name


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 2**19), st.integers(1, 3)
)
def test_any_lengths_budget_and_workers_give_the_same_losses(lengths, budget, workers):
    assert_matches_stock(
        tiny_model("mistral", num_hidden_layers=2),
        random_batch(lengths),
        budget=budget,
        workers=workers,
    )


@given(
    st.lists(st.integers(1, 999), min_size=1, max_size=40),
    st.integers(1, 99),
    st.integers(1, 9999),
    st.integers(1, 6),
)
def test_passes_cover_everything_once_within_the_budget(sizes, probes, budget, workers):
    groups, parts = split(
        Sizes(sizes, 0, sum(sizes)), probes, Hardware(budget=budget, workers=workers)
    )
    assert [size for group in groups for size in sizes[group]] == sizes
    assert [probe for part in parts for probe in range(probes)[part]] == list(range(probes))
    for group in groups:
        for copies in {part.stop - part.start for part in parts}:
            assert copies * sum(sizes[group]) <= budget or copies == len(sizes[group]) == 1


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_slopes_match_autograds_directional_derivative(estimator):
    model, batch = tiny_model("llama"), random_batch()
    bench = Bench(model)
    _, slopes = ESTIMATORS[estimator](lambda *probes: bench.losses(batch, *probes), KEYS, 1e-4)
    oracles.stock_losses(model.requires_grad_(), batch).mean().backward()
    expected = [
        sum(
            (p.grad * oracles.direction(key, name, p.shape)).sum()
            for name, p in bench.trained.items()
        )
        for key in KEYS
    ]
    np.testing.assert_allclose(slopes.mean(axis=1), expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("family", PERTURBATIONS)
def test_the_mean_estimate_converges_to_the_gradient(family):
    model = tiny_model("opt", vocab_size=600, hidden_size=8, ffn_dim=8, num_hidden_layers=1)
    batch, errors = random_batch(lengths=(6, 4)), []
    oracles.stock_losses(model.requires_grad_(), batch).mean().backward()
    for count in (500, 8000):
        bench, keys = (
            Bench(model, family, only="layers", batched=True),
            direction_keys(0, 1, 0, count),
        )
        _, slopes = ESTIMATORS["rge-central"](lambda *p, b=bench: b.losses(batch, *p), keys, 1e-3)
        bench.weights.advance(
            Trajectory(0, 0).step(keys, slopes.mean(axis=1) / count, 1), bench.space
        )
        gradient = torch.cat([p.grad.flatten() for p in bench.trained.values()])
        estimate = torch.cat(
            [
                p.detach().flatten() - bench.weights.exact[n].flatten()
                for n, p in bench.trained.items()
            ]
        )
        # Theory: the squared relative error is the dimension over the count.
        errors.append(
            (estimate - gradient).norm() / gradient.norm() / (len(gradient) / count) ** 0.5
        )
    assert errors == pytest.approx([1, 1], abs=0.2)


@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_local_steps_read_the_weights_that_applying_them_would_write(family):
    bench, batch = Bench(tiny_model("gpt2"), family), random_batch()
    trajectory = Trajectory(momentum=0.9, weight_decay=0.5).step(
        KEYS, np.array([1, -2, 3.0]) / 3, 0.01
    )
    bench.weights.advance(trajectory, bench.space)  # so that there is a momentum buffer
    before = bench.losses(batch)
    overlaid = bench.losses(batch, moved=trajectory.change)
    bench.weights.advance(trajectory, bench.space)
    np.testing.assert_allclose(overlaid, bench.losses(batch), atol=2e-5)
    assert np.abs(overlaid - before).max() > 0.01


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "bloom", "gemma2", "mixtral", "gpt_neo"])
def test_other_architectures_are_not_packed(kind):
    assert not can_pack(AutoConfig.for_model(kind), "causal")


def test_attention_that_is_not_causal_is_not_packed_as_if_it_were():
    assert can_pack(AutoConfig.for_model("gemma3_text"), "causal")
    assert not can_pack(
        AutoConfig.for_model("gemma3_text", use_bidirectional_attention=True), "causal"
    )


def test_running_out_of_memory_names_the_option(monkeypatch):
    monkeypatch.setattr(
        "zo_fed.engine.leaves.multiply", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(RunError, match="out of memory: lower --memory-budget"):
        Bench(tiny_model()).losses(random_batch())
    with pytest.raises(RuntimeError, match="another fault"), explaining_memory("advice"):
        raise RuntimeError("another fault")
