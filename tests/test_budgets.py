"""--time-budget and --pass-budget. A round of these runs is 2 clients x 4 examples x 3 passes."""

import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.commands import call, finish, lines
from tests.specs import spec_of, stored_entries, stored_spec
from zo_fed.launch.report import read_record
from zo_fed.report.records import grouped

ROUND = 24


@pytest.fixture
def run(tiny):
    small = ["--train-batch-size=4", "--num-pert=2", "--lr=0.001", "--eval-examples=4"]
    return ["--dataset=demo", f"--large-model={tiny}", *small, "--threads=1", "--output-dir=run"]


def test_a_pass_budget_ends_the_run_and_its_schedule(run, start):
    finish(start("run", *run, f"--pass-budget={5 * ROUND + 5}", "--lr-schedule=linear"))
    rates = [entry.lr / 0.001 for entry in stored_entries("run")]
    assert rates == pytest.approx([1 - done * ROUND / (5 * ROUND + 5) for done in range(5)])
    assert [line["round"] for line in lines("run", "eval")] == [0, 5]
    assert json.loads(Path("run/summary.json").read_text())["final_eval"]["round"] == 5
    assert read_record(Path("run")).state == "finished"


def test_iterations_limit_a_budget_only_if_they_are_given(run):
    assert call("simulate", *run, "--pass-budget=10000", "--iterations=3") == 0
    assert len(lines("run", "round")) == 3
    assert spec_of(method="fedkseed", time_budget=1).iterations > 10**9


def test_a_spent_budget_stays_spent_until_it_is_raised(run):
    for budget, more, rounds in [(2, [], 2), (2, [], 2), (2, ["--iterations=9"], 2), (4, [], 4)]:
        assert call("simulate", *run, f"--pass-budget={budget * ROUND}", *more) == 0
        assert len(lines("run", "round")) == stored_spec("run").iterations == rounds
        assert lines("run", "eval")[-1]["round"] == rounds


def test_a_time_budget_counts_the_rounds_alone_and_across_a_resume(run, monkeypatch):
    clock = count()  # a round takes a second, and so does the pause before the next
    monkeypatch.setattr("zo_fed.master.meter.time", SimpleNamespace(perf_counter=clock.__next__))
    for budget, rounds in [(3.5, 3), (5, 5)]:
        assert call("simulate", *run, f"--time-budget={budget}", "--eval-iterations=1") == 0
        assert len(lines("run", "round")) == rounds


def test_seeds_that_a_budget_ends_at_different_rounds_are_reported_together(run):
    assert call("simulate", *run, f"--pass-budget={ROUND}") == 0
    one, other = (read_record(Path("run")) for _ in range(2))
    other.options.update(seed=1, iterations=2)
    assert len(grouped([one, other])) == 1
