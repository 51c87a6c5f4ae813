"""Factored probes against autograd through stock models, and grids against their definition."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoTokenizer

from tests import oracles
from tests.engines import Bench, linear_layers, random_batch
from tests.models import CASES, tiny_model
from tests.specs import spec_of
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, LayerVectors, Probes
from zo_fed.errors import InputError
from zo_fed.participant.replica import Replica
from zo_fed.protocol import Row
from zo_fed.protocol.encoding import encode_terms, new_entry
from zo_fed.protocol.instructions import is_well_formed
from zo_fed.tasks.batches import Batch, Example, Pairs
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.task import ModuleTask
from zo_fed.zo.terms import Directions, Family, Grid, Rule, Terms

FAMILY = Family("lowrank", tensors="upper-outputs")


def margin_of(logits, target):
    return logits[torch.arange(len(logits)) != target].logsumexp(0) - logits[target]


def stock_factors(model, batch, layers):
    """Each read's margin; and by layer, its slopes, its inputs, and the inputs of all tokens."""
    seen, margins, found = {}, [], {name: ([], [], []) for name in layers}
    for name in layers:
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, args, y, name=name: seen.update({name: (args[0], y)})
        )
    for example in batch.examples:
        with torch.enable_grad():
            logits = model.requires_grad_()(torch.tensor([example.tokens])).logits[0]
            if batch.answers:
                logits = torch.stack([logits[:, np.ravel(a)].mean(1) for a in batch.answers], 1)
            for at, target in enumerate(example.targets, -len(example.targets)):
                margins.append(margin := margin_of(logits[at], target))
                for name, (outputs, inputs) in layers.items():
                    x, y = seen[name]
                    [slope] = torch.autograd.grad(margin, y, retain_graph=True)
                    found[name][0].append(outputs @ slope.flatten(0, -2)[at])
                    found[name][1].append(inputs @ x.flatten(0, -2)[at])
        for name, (_, inputs) in layers.items():
            found[name][2].extend(seen[name][0].flatten(0, -2) @ inputs.T)
    arrays = [[torch.stack(part).detach().numpy() for part in parts] for parts in found.values()]
    return torch.stack(margins).detach().numpy(), arrays


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("answers", "reads"), [(None, 3), (((7,), (11, 7), (13, 2, 2)), 1)])
def test_they_equal_autograd_in_every_linear_layer(case, answers, reads):
    model, batch = tiny_model(case), random_batch((1, 2, 17, 9), answers, reads)
    layers = linear_layers(model)
    factors = Bench(model, budget=2**16, workers=2).factors(batch, layers, mu=1e-3)
    margins, expected = stock_factors(model, batch, layers)
    np.testing.assert_allclose(factors.margins, margins, atol=1e-4)
    for name, own, (slopes, inputs, of_all) in zip(layers, factors.layers, expected, strict=True):
        # A ReLU near its kink is off for a few. The constant is float32's rounding, over mu.
        error = np.quantile(np.abs(own.slopes - slopes), 0.9)
        assert error < 0.03 * np.abs(slopes).max() + 2e-3, name
        np.testing.assert_allclose(own.inputs, inputs, atol=1e-3)
        np.testing.assert_allclose(own.input_squares, of_all.T @ of_all, rtol=1e-3, atol=1e-2)


def test_some_of_the_reads_give_what_they_do_among_all():
    model, batch = tiny_model("llama"), random_batch((5, 17, 9), None, 4)
    bench, layers = Bench(model), linear_layers(model, "o_proj")
    whole, some = (bench.factors(batch, layers, 0.01, reads) for reads in (None, [1, 2, 11]))
    for one, other in zip(whole.layers, some.layers, strict=True):
        np.testing.assert_allclose(one.slopes[[1, 2, 11]], other.slopes, atol=2e-3)


def test_partial_passes_are_counted_by_their_multiply_adds(monkeypatch):
    monkeypatch.setattr("zo_fed.engine.kernels._ONEDNN", {})  # which the counter cannot see
    model = tiny_model(hidden_size=256, ffn_dim=1024)
    batch = Batch([Example(tuple(range(first, first + 9)), (0,)) for first in (10, 30)], (3, 4))

    def flops(work):
        with FlopCounterMode(display=False) as counter:
            return work(), counter.get_total_flops()

    bench, layers = Bench(model, "lowrank", only=".2.fc"), linear_layers(model, "fc2")
    unit = flops(lambda: bench.engine.outcomes(batch, None))[1] / 2
    factors, spent = flops(lambda: bench.factors(batch, layers, 0.01))
    assert factors.passes == pytest.approx(spent / unit, rel=0.02)
    probes = Probes(bench.space, Directions("a", 3).keys(0), np.ones(3))
    spent = flops(lambda: bench.engine.outcomes(batch, probes))[1]
    assert bench.engine.passes(batch, probes) == pytest.approx(spent / unit, rel=0.02)


def entry_with(*terms):
    entry = new_entry(1, 0.5, FAMILY, Rule())
    rows = (encode_terms(each, Row(values=each.coefficients)) for each in terms)
    entry.steps.add().terms.extend(rows)
    return entry


@pytest.mark.parametrize(
    ("case", "depth", "name"),
    [
        ("opt", 1, "model.decoder.layers.6.fc2.weight"),
        ("opt", 1000, "model.decoder.layers.11.self_attn.out_proj.weight"),
        ("gpt2", 620, "transformer.h.9.mlp.c_proj.weight"),
    ],
)
def test_a_grid_is_written_as_the_run_folders_page_defines_it(case, depth, name, tiny):
    tiny_model(case, num_hidden_layers=12).save_pretrained("deep")
    AutoTokenizer.from_pretrained(tiny).save_pretrained("deep")
    replica = Replica(spec_of(large_model="deep", dataset="demo", seed=3), Hardware())
    before = {key: weight.clone() for key, weight in replica.weights.exact.items()}
    core = np.arange(6.0).reshape(2, 3) - 2
    replica.apply([entry_with(Terms(Grid("here", 2, 3, depth), core.ravel()))])

    def vector(side, index, part):
        key, size = oracles.key_at(f"3/here/{side}", index), before[name].shape["uv".index(part)]
        return oracles.direction(key, f"{name}/{part}", (size, 1), "rademacher")[:, 0]

    output, input = "vu" if case == "gpt2" else "uv"
    change = sum(
        value * torch.outer(vector("outputs", row, output), vector("inputs", column, input))
        for (row, column), value in np.ndenumerate(core)
    )
    before[name] -= 0.5 * (change.T if case == "gpt2" else change)
    torch.testing.assert_close(replica.weights.exact, before)


@pytest.mark.parametrize(("columns", "depth"), [(4, 1), (3, 0), (3, 1001)])
def test_a_grid_that_is_ragged_or_lies_nowhere_is_malformed(columns, depth):
    entry = entry_with(Terms(Grid("here", 2, 3, 1), np.ones(6)))
    assert is_well_formed(entry)
    entry.steps[0].terms[0].columns, entry.steps[0].terms[0].depth = columns, depth
    assert not is_well_formed(entry)


def test_answers_scored_by_likelihood_give_their_questions_slopes(reader):
    """Only the last matrix leaves every other token alone, so that autograd is the same thing."""
    answers = "0=awful film,1=great"
    spec = spec_of(large_model=reader, dataset="demo", answers=answers, answer_scoring="likelihood")
    learner = Replica(spec, Hardware()).learner
    batch = Shares(spec, None, learner.tokenizer).batch(1, 0, 0).select(range(3))
    stock = tiny_model(max_position_embeddings=256).requires_grad_()
    [(name, (outputs, inputs))] = linear_layers(stock, "2.fc2").items()
    probes = LayerProbes(learner.weights, [LayerVectors(name, outputs, inputs)], 1e-3)
    factors = learner.factors(batch, probes)
    measured = factors.jacobian(factors.layers[0].slopes, factors.layers[0].inputs)
    for number, question in enumerate(batch.questions):
        scores = []
        for example in batch.select([number]).examples:
            logits = stock(torch.tensor([example.tokens])).logits[0, -len(example.targets) :]
            scores.append(logits.log_softmax(1)[range(len(logits)), example.targets].sum())
        margin = margin_of(torch.stack(scores), question.label)
        [gradient] = torch.autograd.grad(margin, stock.get_parameter(name))
        assert factors.margins[number] == pytest.approx(margin.item(), abs=1e-4)
        expected = outputs @ gradient @ inputs.T
        np.testing.assert_allclose(measured[number], expected, atol=0.02 * expected.abs().max())


def module_learner(model):
    task = ModuleTask(lambda: model, nn.CrossEntropyLoss(reduction="none"), lambda *_: [])
    return Replica(spec_of(dataset="mnist"), Hardware(workers=2), task=task).learner


def test_those_of_a_plain_module_equal_autograd():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    x, labels = torch.randn(4, 5), [0, 1, 2, 1]
    outputs, inputs, learner = torch.randn(3, 7), torch.randn(2, 5), module_learner(model)
    probes = LayerProbes(learner.weights, [LayerVectors("0.weight", outputs, inputs)], 1e-3)
    factors = learner.factors(Pairs(list(zip(x, labels, strict=True))), probes)
    measured = factors.jacobian(factors.layers[0].slopes, factors.layers[0].inputs)
    for number, label in enumerate(labels):
        [gradient] = torch.autograd.grad(margin_of(model(x[number]), label), model[0].weight)
        np.testing.assert_allclose(measured[number], outputs @ gradient @ inputs.T, atol=0.02)


def test_a_module_without_a_linear_layer_is_refused():
    with pytest.raises(InputError, match="matrices of linear layers"):
        module_learner(nn.Conv1d(1, 1, 1)).trainable(FAMILY.tensors)
