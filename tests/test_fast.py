import json
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zo_fed
from tests.commands import call, finish, lines, losses
from tests.models import save_tiny
from tests.specs import spec_of, stored_entries
from zo_fed.methods.fast import Fast
from zo_fed.tasks.shares import Shares
from zo_fed.zo.factors import Factors, LayerFactors


@pytest.fixture
def quick(tiny):
    local = ["--device=cpu", "--threads=1"]
    return ["--method=fast", f"--large-model={tiny}", "--dataset=demo", "--iterations=6", *local]


def method_with(**constants):
    spec = spec_of(method="fast")
    return type("Changed", (Fast,), constants)(spec.method_options, spec)


def logistic(inputs, signs, weights):
    """The factors of logistic regression, as one layer with one output."""
    layer = LayerFactors(-signs[:, None], inputs, inputs.T @ inputs, np.ones(len(inputs)))
    return Factors([layer], -signs * (inputs @ weights), np.ones(len(inputs)))


def test_a_step_minimises_the_misfit_plus_the_change_of_the_outputs():
    rng, method = np.random.default_rng(0), method_with(trust=np.inf)
    inputs, signs, mean = rng.normal(size=(30, 8)), rng.choice([-1.0, 1], 30), rng.normal(size=8)
    factors = logistic(inputs, signs, rng.normal(size=8))
    [step] = method.solve(factors, mean)

    covariance = inputs.T @ inputs / 30
    metric = covariance + method.ridge * np.median(np.linalg.eigvalsh(covariance)) * np.eye(8)
    damping = method.damping * np.mean(np.sum(inputs @ np.linalg.inv(metric) * inputs, axis=1))
    misfit = -signs * (inputs @ step) - method.gain / (1 + np.exp(-factors.margins))
    of_anchors = (method.anchoring * signs.mean() ** 2) ** 2 * 30 * mean * (mean @ step)
    gradient = inputs.T @ (-signs * misfit) + of_anchors + damping * metric @ step
    assert np.abs(step).max() > 0.1
    np.testing.assert_allclose(gradient, 0, atol=1e-8)

    [short] = method_with().solve(factors, mean)
    np.testing.assert_allclose(short, step * Fast.trust / np.sqrt(step @ metric @ step))


def test_anchors_let_clients_that_each_hold_one_label_learn_together():
    def final_loss(method):
        rng, weights = np.random.default_rng(0), np.zeros(40)

        def examples(sign, count):  # a weak signal beside a large common part, as in hidden states
            signal = 0.3 * sign * np.resize([1, -1], 40)
            return 5 + signal + rng.normal(size=(count, 40)), np.full(count, sign)

        for _ in range(15):
            batches = [logistic(*examples(sign, 64), weights) for sign in (-1.0, 1.0)]
            mean = np.mean([batch.layers[0].inputs for batch in batches], axis=(0, 1))
            weights = weights - np.mean([method.solve(batch, mean)[0] for batch in batches], axis=0)
        held_out = [logistic(*examples(sign, 500), weights).margins for sign in (-1.0, 1.0)]
        return np.logaddexp(0, held_out).mean()

    assert final_loss(method_with()) < 0.4 < 0.6 < final_loss(method_with(anchoring=0))


def test_clients_count_by_their_examples_unless_some_may_be_faulty():
    assert spec_of(method="fast").weighting == "examples"
    assert spec_of(method="fast", aggregation="median", num_sample_clients=3).weighting == "equal"


@pytest.mark.parametrize("shape", [(5, 1), (1, 5), (5, 9)])
@pytest.mark.parametrize("margin", [-1e30, 0, 1e30])
@pytest.mark.parametrize("fill", [np.zeros, np.ones])
def test_flat_or_extreme_measurements_give_a_finite_step(shape, margin, fill):
    inputs, count = fill(shape), shape[0]
    layer = LayerFactors(fill((count, 2)), inputs, inputs.T @ inputs, fill(count))
    factors = Factors([layer], np.full(count, margin), np.ones(count))
    assert np.isfinite(method_with().solve(factors, inputs[0])).all()


@pytest.mark.parametrize("count", [1, 4, 6, 30])
def test_rounds_reach_every_matrix_and_a_round_spreads_evenly(count):
    method = method_with()
    rounds = [{(grid.depth - 1) * count // 1000 for grid in method.grids(r)} for r in range(1, 99)]
    assert set().union(*rounds) == set(range(count))
    assert {len(reached) for reached in rounds} == {min(count, 6)}


def test_it_teaches_a_pretrained_model_a_fixed_completion(pretrained):
    Path("data").mkdir()
    for split, words in {"train": "film play show match", "validation": "opera house"}.items():
        rows = [
            {"prompt": f"I saw the {w}. Rating:", "completion": "three purple stars"}
            for w in words.split()
        ]
        Path(f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ["--dataset=custom", "--data-dir=data", "--num-clients=2", "--max-new-tokens=5"]
    own = ["--method=fast", f"--large-model={pretrained}", "--iterations=16", "--output-dir=run"]
    assert call("simulate", *options, *own) == 0
    first, last = lines("run", "eval")
    assert first["f1"] < 0.2
    assert last["f1"] == 1


def test_grpc_resuming_and_the_export_equal_the_simulation(start, quick, tiny):
    quick += ["--eval-iterations=3", "--local-update-steps=2", "--lr=0.3", "--lr-schedule=constant"]
    quick += ["--compression=none"]
    assert call("simulate", *quick, "--output-dir=whole") == 0
    assert call("simulate", *quick, "--iterations=3", "--output-dir=parts") == 0
    finish(start("run", "--iterations=6", "--threads=1", "--output-dir=parts"))
    assert losses("parts") == pytest.approx(losses("whole"), abs=1e-3)

    assert call("export", "whole", "out") == 0
    base, trained = (AutoModelForCausalLM.from_pretrained(n).state_dict() for n in (tiny, "out"))
    changed = {name for name in base if not base[name].equal(trained[name])}
    assert changed == {
        f"model.decoder.layers.{block}.{matrix}.weight"
        for block in (1, 2)
        for matrix in ("self_attn.out_proj", "fc2")
    }


@pytest.mark.parametrize("case", ["opt", "gpt2"])
def test_its_adapter_computes_what_its_whole_export_does(quick, case):
    own = [f"--large-model={save_tiny('base', case)}", "--num-pert=2", "--probed-layers=4"]
    assert call("simulate", *quick, *own, "--iterations=3", "--output-dir=run") == 0
    assert call("export", "run", "whole") == 0
    assert call("export", "run", "adapter", "--adapter") == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert set(adapted.peft_config["default"].rank_pattern.values()) == {3 * 2}
    tokens = torch.arange(20)[None]
    base, whole = (
        AutoModelForCausalLM.from_pretrained(n)(tokens).logits for n in ("base", "whole")
    )
    torch.testing.assert_close(adapted(tokens).logits, whole, atol=1e-4, rtol=0)
    assert (whole - base).abs().max() > 0.01


def test_a_change_that_no_adapter_can_hold_is_refused(simulated, capsys):
    assert call("export", simulated, "adapter", "--adapter") == 2
    assert "which LoRA cannot express" in capsys.readouterr().err
    assert not Path("adapter").exists()


def test_a_round_costs_a_client_under_16_kilobytes(quick):
    own = "--num-clients=1", "--eval-iterations=0", "--output-dir=run"
    assert call("simulate", *quick, *own) == 0
    *_, before, after = (line["bytes_up"] + line["bytes_down"] for line in lines("run", "round"))
    assert 2 * 6 * 32 * 46 * 6 / 8 < after - before < 16_000


def test_a_median_withstands_a_client_that_ruins_the_mean(quick):
    quick += ["--num-clients=5", "--num-sample-clients=5", "--byz-type=gaussian", "--iterations=12"]
    assert call("simulate", *quick, "--aggregation=median", "--output-dir=median") == 0
    call("simulate", *quick, "--output-dir=mean")
    first, *_, last = lines("median", "round")
    assert last["loss"] < first["loss"] - 0.02
    largest = [
        stored_entries(run)[0].steps[0].terms[0].coefficients.scale for run in ("median", "mean")
    ]
    assert largest[1] > 1000 * largest[0]


def test_trainable_chooses_other_matrices_and_must_leave_one(quick, capsys):
    assert call("simulate", *quick, "--trainable=layers.0.fc1", "--output-dir=run") == 0
    assert call("simulate", *quick, "--trainable=bias") == 2
    assert "matrices of linear layers" in capsys.readouterr().err


def test_a_client_sees_each_example_once_an_epoch_even_if_it_starts_again(tiny):
    spec = spec_of(method="fast", dataset="demo", num_clients=4, train_batch_size=25)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    turns = [round for round in range(1, 40) if 0 in spec.sampled(round)][:8]
    batches = [Shares(spec, None, tokenizer).batch(round, 0, 0).examples for round in turns]
    split, share = Shares(spec, None, tokenizer).of(0)
    for epoch in (batches[:4], batches[4:]):
        assert Counter(chain(*epoch)) == Counter(split.batch(share.tolist()).examples)
    assert batches[0] != batches[4]


def test_it_trains_a_plain_module():
    torch.manual_seed(0)
    inputs = torch.randn(400, 10)
    pairs = list(zip(inputs, inputs[:, :3].argmax(1), strict=True))
    model = torch.nn.Sequential(torch.nn.Linear(10, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))
    options = {"method": "fast", "iterations": 40, "num_pert": 8, "probed_layers": 2}
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    run = zo_fed.train(model, loss, pairs[:300], pairs[300:], **options)
    assert run.evaluations[0]["accuracy"] < 0.6
    assert run.evaluations[-1]["accuracy"] > 0.85
