"""Answers of several tokens, against the stock forward of the export."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import call, lines
from tests.models import sentences
from tests.specs import spec_of
from zo_fed.tasks.catalog import TASKS
from zo_fed.tasks.shares import Shares

ANSWERS = ["an utter shambles", "worthwhile"]


def train(reader, folder, *options, answers=ANSWERS):
    task = ["--dataset=demo", f"--answers=0={answers[0]},1={answers[1]}", "--max-length=200"]
    own = [f"--large-model={reader}", "--iterations=2", "--threads=1", f"--output-dir={folder}"]
    assert call("simulate", *task, *own, *options) == 0


@pytest.mark.parametrize("method", ["fast", "rge", "fedavg"])
def test_an_answers_score_is_the_mean_of_its_tokens_logits(reader, method):
    train(reader, "run", f"--method={method}")
    assert call("export", "run", "out") == 0
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("out"),
        AutoTokenizer.from_pretrained("out"),
    )
    tokens = [tokenizer.encode(f" {answer}", add_special_tokens=False) for answer in ANSWERS]
    assert min(map(len, tokens)) > 1
    texts, labels = zip(*sentences(TASKS["demo"], "validation"), strict=True)
    logits = torch.stack(
        [model(torch.tensor([tokenizer.encode(f"{t} It was")])).logits[0, -1] for t in texts]
    )
    scores = torch.stack([logits[:, own].mean(1) for own in tokens], 1)
    first, last = lines("run", "eval")
    assert last["loss"] == pytest.approx(
        cross_entropy(scores, torch.tensor(labels)).item(), abs=1e-5
    )
    assert last["loss"] != first["loss"]


def test_passes_count_what_the_answers_really_cost(reader):
    def passes(folder, *options, **answers):
        train(reader, folder, "--lr=0.001", "--eval-iterations=0", *options, **answers)
        return lines(folder, "round")[0]["forward_passes"]

    assert passes("one", answers=["bad", "good"]) == passes("mean") == 2 * 32 * 6
    assert 1.1 < passes("likelihood", "--answer-scoring=likelihood") / (2 * 32 * 6) < 2


@pytest.mark.parametrize(
    ("answers", "examples"),
    [("0=bad,1=bad good", 1), ("0=good bad,1=bad good", 2), ("0=bad,1=bad bad", 2)],
)
def test_answers_that_mean_logits_cannot_tell_apart_are_scored_by_likelihood(
    reader, answers, examples
):
    spec = spec_of(dataset="demo", answers=answers, max_length=200)
    batch = Shares(spec, None, AutoTokenizer.from_pretrained(reader)).batch(1, 0, 0)
    assert len(batch.examples) == examples * len(batch)
