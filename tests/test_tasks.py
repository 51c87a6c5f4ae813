"""Every text task, against stock Transformers and others' metrics."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import zo_fed
from tests import oracles, stock
from tests.commands import call, lines, losses
from tests.engines import KEYS, LENGTHS, Bench, random_batch
from tests.models import CASES, tiny_model
from tests.samples import records, write_hub, write_official
from tests.specs import spec_of
from zo_fed.engine.decoding import Ending
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import Probes
from zo_fed.errors import InputError
from zo_fed.models.loading import load_model
from zo_fed.models.options import MODELS
from zo_fed.participant.replica import Replica
from zo_fed.tasks.batches import Question
from zo_fed.tasks.catalog import IMAGE_SETS, TASKS
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.data import Data
from zo_fed.tasks.options import DATASETS
from zo_fed.tasks.rows import Rows
from zo_fed.zo.terms import Family

CHOOSING = ["cb", "rte", "wic", "wsc", "boolq", "multirc", "copa", "qqp"]
GENERATING = ["squad", "drop", "xsum"]
QUICK = {"device": "cpu", "threads": 1, "max_new_tokens": 6, "quiet": True, "data_dir": "data"}


def test_every_task_is_an_option():
    assert DATASETS.keys() - DATASETS.pins.keys() == {*TASKS, *IMAGE_SETS, "images"}


@pytest.mark.parametrize("task", CHOOSING + GENERATING)
def test_scores_equal_stock_transformers_and_training_lowers_the_loss(task, reader):
    cases = stock.read_cases(task, write_official(task, Path("data")))
    run = zo_fed.simulate(
        dataset=task, large_model=reader, method="fast", num_pert=12, iterations=6, lr=0.2, **QUICK
    )
    tokenizer = AutoTokenizer.from_pretrained(reader)
    models = AutoModelForCausalLM.from_pretrained(reader), zo_fed.load_model(run, device="cpu")
    for line, model in zip(run.evaluations, models, strict=True):
        expected = stock.scores(task, cases, model, tokenizer, most=6) | {"examples": len(cases)}
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert run.evaluations[1]["loss"] < run.evaluations[0]["loss"]


@pytest.mark.parametrize("task", CHOOSING + GENERATING)
def test_the_hubs_form_gives_the_official_files_rows(task, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_official(task, tmp_path / "data")
    write_hub(TASKS[task].source, [row for _, rows in records(task) for row in rows])
    hub, file = (Rows(TASKS[task], "validation", at, None) for at in (None, tmp_path / "data"))
    assert [row[1:] for row in hub] == [row[1:] for row in file] != []


SENTENCES = st.lists(
    st.sampled_from(["The", "a", "an", "Cat", "cat,", "sat", "7.5", "-"]), max_size=6
).map(" ".join)


@given(
    st.sampled_from(GENERATING),
    st.lists(st.tuples(SENTENCES, SENTENCES, SENTENCES), min_size=1, max_size=3),
)
def test_text_metrics_equal_others(task, rows):
    cases = [stock.Case("", references[: 1 if task == "xsum" else 2]) for _, *references in rows]
    texts = [text for text, *_ in rows]
    ours = TASKS[task].metrics([Question(references=case.answers) for case in cases], texts)
    expected = stock.official(task, cases, texts)
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "said", "right", "score", "exact"),
    [
        ("custom", "A", "A", 1, 1),
        ("custom", "?", " ?\n", 1, 1),
        ("custom", "5", "-5", 0, 0),
        ("custom", "15", "1.5", 0, 0),
        ("custom", "the cat", "a cat", 0.5, 0),
        ("xsum", "да", "нет", 0, 0),
        ("xsum", "Да, нет", "да нет", 1, 0),
        ("xsum", "कि", "की", 0, 0),
        ("squad", "The cat.", "cat", 1, 1),
    ],
)
def test_only_squad_and_drop_normalise_as_squad_does(task, said, right, score, exact):
    found = TASKS[task].metrics([Question(references=(right,))], [said])
    assert (found[TASKS[task].headline], found["accuracy"]) == (score, exact)


def test_each_task_names_its_headline():
    named = {name: task_of(spec_of(dataset=name)).headline for name in [*CHOOSING, *GENERATING]}
    others = {"qqp": "f1", "squad": "f1", "drop": "f1", "xsum": "rouge_l"}
    assert named == dict.fromkeys(named, "accuracy") | others
    assert task_of(spec_of(dataset="custom", answers="a=b,c=d")).headline == "accuracy"


@given(st.sampled_from(["cb", "qqp", "multirc"]), st.data())
def test_label_metrics_equal_scikit_learns(task, data):
    label = st.integers(0, len(TASKS[task].answers) - 1)
    rows = data.draw(st.lists(st.tuples(label, label, st.integers(0, 2)), min_size=1, max_size=9))
    predictions = [prediction for _, prediction, _ in rows]
    ours = TASKS[task].metrics([Question(truth, group=n) for truth, _, n in rows], predictions)
    cases = [stock.Case("", [], truth, n) for truth, _, n in rows]
    assert ours == pytest.approx(stock.official(task, cases, predictions))


@pytest.mark.parametrize("case", CASES)
def test_decoding_at_each_probe_equals_stock_generation(case):
    model, prompts = tiny_model(case), [example.tokens for example in random_batch().examples]
    bench = Bench(model, budget=2**16, workers=2)
    probes = Probes(bench.space, KEYS[:2], LENGTHS[:2])
    decoded = bench.engine.decode(prompts, probes, Ending(lambda token: token % 4 == 0, 7))
    for key, length, outputs in zip(KEYS, LENGTHS, decoded, strict=False):
        weights = oracles.moved(bench.trained, oracles.directions(key, bench.trained), length)
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = torch.tensor([[*prompt, *output[:-1]]])
            logits = torch.func.functional_call(model, weights, tokens).logits
            assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == output
            assert all(token % 4 for token in output[:-1])
            assert output[-1] % 4 == 0 or len(output) == 7


def test_decoding_stops_at_the_models_last_position():
    [[output]] = Bench(tiny_model()).engine.decode([(5,) * 61], None, Ending(lambda _: False, 50))
    assert len(output) == 4


@pytest.mark.parametrize("task", ["cb", "squad"])
def test_the_metric_objective_is_one_minus_the_metric_at_each_probe(task, reader):
    path = write_official(task, Path("data"))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(reader),
        AutoTokenizer.from_pretrained(reader),
    )
    if task == "squad":  # answers that the model gives, or all would score 0
        cases = stock.read_cases(task, path)
        text = path.read_text()
        for case in cases[::2]:
            said = stock.greedy(model, tokenizer, tokenizer.encode(case.prompt), 3)
            text = text.replace(f'"text": "{case.answers[1]}"', f'"text": {json.dumps(said)}')
        path.write_text(text)
    spec = spec_of(dataset=task, large_model=reader, objective="metric", max_new_tokens=3)
    replica, cases = Replica(spec, Hardware()), stock.read_cases(task, path)
    batch = Data(spec, Path("data"), replica.learner.tokenizer).validation.batch(range(9))
    ours = replica.learner.losses(batch, Probes(replica.space(Family()), KEYS, 5 * LENGTHS)).mean(
        axis=1
    )
    base, expected = {n: p.detach().clone() for n, p in model.named_parameters()}, []
    for key, length in zip(KEYS, 5 * LENGTHS, strict=True):
        model.load_state_dict(
            oracles.moved(base, oracles.directions(key, base), length), strict=False
        )
        found = stock.scores(task, cases, model, tokenizer, most=3)
        expected.append(1 - found.get("f1", found.get("accuracy")))
    np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert len(set(expected)) > 1


@pytest.mark.parametrize("task", ["cb", "rte", "wsc", "boolq", "multirc", "squad", "drop"])
def test_cutting_takes_from_the_context_alone(task, reader):
    cases = stock.read_cases(task, write_official(task, Path("data")))
    tokenizer = AutoTokenizer.from_pretrained(reader)
    template = len(tokenizer.encode(re.sub(r"{\w+}", "", TASKS[task].prompt)))
    spec = spec_of(dataset=task, max_length=template + 8)
    split, cut = Data(spec, Path("data"), tokenizer).training, 0
    for index, case in enumerate(cases):
        batch, context = split.batch([index]), split.rows[index].texts[TASKS[task].context[0]]
        before, _, after = case.prompt.partition(context)
        text = tokenizer.decode(batch.examples[0].prompt)
        assert text.startswith("</s>" + before.rstrip(" "))
        assert text.endswith(context[-1] + after)
        assert batch.cut == (len(text) < len("</s>" + case.prompt))
        cut += batch.cut
    assert cut > len(cases) / 2


def test_the_run_says_how_many_were_cut(reader, capsys):
    cases = stock.read_cases("rte", write_official("rte", Path("data")))
    lengths = sorted(
        map(len, AutoTokenizer.from_pretrained(reader)([c.prompt for c in cases])["input_ids"])
    )
    over = sum(length > lengths[4] for length in lengths)
    options = ["--dataset=rte", "--data-dir=data", "--num-clients=1", "--iterations=2", "--lr=0"]
    assert call("simulate", *options, "--large-model", reader, f"--max-length={lengths[4]}") == 0
    assert f"of {2 * over} examples in training batches and {over} in" in capsys.readouterr().out


def test_a_row_that_no_cut_makes_fit_is_refused_before_training(reader, capsys):
    path = write_official("rte", Path("data")).with_stem("train")
    with path.open("a") as file:
        file.write(json.dumps({"premise": "a", "hypothesis": "x " * 300, "label": 0}))
    options = ["--dataset=rte", "--data-dir=data", "--train-batch-size=1", "--output-dir=run"]
    assert call("simulate", *options, "--large-model", reader) == 2
    assert "train.jsonl line 10: even with its context cut" in capsys.readouterr().err
    assert not lines("run", "round")


@pytest.mark.parametrize("task", ["copa", "squad"])
def test_grpc_equals_the_simulation(task, reader, roles):
    write_official(task, Path("data"))
    options = [f"--dataset={task}", "--large-model", reader, "--data-dir=data", "--iterations=3"]
    options += ["--num-clients=2", "--lr=1e-3", "--max-new-tokens=4", "--threads=1", "--device=cpu"]
    started = [
        roles.start(role, *options, "--output-dir=run")
        for role in ("master", "client", "client", "eval")
    ]
    assert call("simulate", *options, "--output-dir=simulated") == 0
    for role in started:
        role.finish()
    assert losses("run") == pytest.approx(losses("simulated"), abs=1e-4)


def test_short_names_and_a_gated_models_message(monkeypatch):
    assert spec_of(large_model="Qwen3-0.6B").large_model == "Qwen/Qwen3-0.6B"
    assert {name.split("-")[0] for name in MODELS} >= {"opt", "qwen3", "llama", "gemma", "smollm2"}

    def gated(*_, **__):
        raise GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    with pytest.raises(InputError, match=r"Llama-3\.2-1B is gated.*hf auth login"):
        load_model(MODELS["llama-3.2-1b"])
