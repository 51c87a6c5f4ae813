"""python -m benchmarks.suite --data-root DIR [--model NAME] [--only PART ...] [--tasks NAME ...]

`fast` beside backpropagation: the tables of docs/fast.md. DIR has a folder for each task of
suite_tasks.py. `fast` gets a multiple of backpropagation's time as its budget.
It runs what results/suite.json lacks, so delete that file on another machine. Everything takes
about 90 minutes on two cores. Run nothing else meanwhile.
"""

import argparse
import csv
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import ablations
from benchmarks.backpropagation import backpropagation
from benchmarks.runs import print_header, print_row, train
from benchmarks.suite_tasks import SUITE, UNTOUCHED, answers_of, rows_of, unrelated_loss
from zo_fed.cli import main as command

STORE = Path(__file__).parent / "results" / "suite.json"
SEEDS, CHEAPEST = (365, 1, 2), ("trec", "sst2")
SKEWED = {"dirichlet_alpha": 0.1}


def kept(name: str, measure: Callable[[], dict]) -> dict:
    def stored() -> dict:
        return json.loads(STORE.read_text()) if STORE.exists() else {}

    if name not in stored():
        result = json.loads(json.dumps(measure()), parse_float=lambda x: round(float(x), 4))
        rows = sorted((stored() | {name: result}).items())
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows)
        STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return stored()[name]


class Suite:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.model, self.data, self.tasks = arguments.model, arguments.data_root, arguments.tasks
        self.time_factor = arguments.time_factor
        self.length = {"iterations": arguments.rounds} if arguments.rounds else {}

    def reference(self, task: str) -> dict:
        name = f"{self.model} {task} backpropagation"
        return kept(name, lambda: backpropagation(self.model, self.data, task))

    def fast(self, task: str, **options) -> dict:
        if "iterations" not in options:
            options["time_budget"] = int(self.time_factor * self.reference(task)["seconds"])
        name = " ".join([self.model, task, *(f"{k}={v}" for k, v in sorted(options.items()))])
        return kept(name, lambda: self.train(task, **options))

    def train(self, name: str, held_out: int = 0, **options) -> dict:
        """With `held_out`, it is scored on that many training rows, and not on validation."""
        task, answers = SUITE[name], answers_of(self.data, name)
        options = {"method": "fast", "dataset": "custom", "large_model": self.model} | options
        options |= {"prompt": task.prompt, "label_column": task.column, "eval_iterations": 10**6}
        options["answers"] = ",".join(map("=".join, answers.items())) or None
        if not answers:  # only the loss is compared
            options["max_new_tokens"] = 1
        splits = {split: rows_of(self.data, name, split) for split in ("train", "validation")}
        if held_out:
            random.Random(0).shuffle(rows := splits["train"])
            splits = {"train": rows[held_out:], "validation": rows[:held_out]}
        with tempfile.TemporaryDirectory() as scratch:
            for split, rows in splits.items():
                with Path(scratch, f"{split}.csv").open("w", newline="") as file:
                    (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
                    writer.writerows(rows)
            run = train("simulate", folder := Path(scratch, "run"), data_dir=scratch, **options)
            command(["export", str(folder), out := f"{scratch}/out"])
            tuned = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
            unrelated = unrelated_loss(*tuned, self.data)
        score, last = run.scores[-1], run.rounds[-1]
        return {
            "loss": score["loss"],
            "accuracy": score.get("accuracy"),
            "unrelated": unrelated,
            "seconds": sum(line["seconds"] for line in run.rounds),
            "rounds": last["round"],
            "forward_passes": last["forward_passes"],
        }

    def table(self) -> None:
        columns = (
            "Untrained",
            "Backpropagation",
            "`fast`",
            "Share",
            "Rounds",
            "Time",
            "Side effects",
        )
        print_header("Task", *columns)
        shares = []
        for task in self.tasks:
            reference, own = self.reference(task), self.fast(task, seed=SEEDS[0], **self.length)
            results = reference["before"], reference["after"], own
            figure, form = ("loss", ".2f") if SUITE[task].answers is None else ("accuracy", ".1%")
            before, best, reached = (result[figure] for result in results)
            share = (reached - before) / (best - before)
            shares += [share] if figure == "accuracy" else []
            rises = [result["unrelated"] - results[0]["unrelated"] for result in results[1:]]
            print_row(
                task,
                *(format(value, form) for value in (before, best, reached)),
                f"{share:.0%}",
                own["rounds"],
                f"{own['seconds']:.0f} s against {reference['seconds']:.0f}",
                f"{rises[1]:+.2f} against {rises[0]:+.2f}",
            )
        if shares:
            print(f"\nMean share of the gain in accuracy: {fmean(shares):.1%}")

    def seeds(self) -> None:
        """With a fixed number of rounds, so that the machine's speed plays no part."""
        print_header("Task", *(f"Seed {seed}" for seed in SEEDS))
        for task in (task for task in CHEAPEST if task in self.tasks):
            runs = [self.fast(task, iterations=60, seed=seed) for seed in SEEDS]
            print_row(task, *(f"{run['accuracy']:.1%}" for run in runs))

    def skew(self) -> None:
        print_header("Task", "Rounds", "Skewed by label")
        for task in (task for task in CHEAPEST if task in self.tasks):
            run = self.fast(task, seed=SEEDS[0], **SKEWED, **self.length)
            print_row(task, run["rounds"], f"{run['accuracy']:.1%}")

    def parts(self) -> None:
        print_header("Change", "Loss", "Accuracy", "Loss on unrelated text")
        short = {"plugin": ablations.__name__, "held_out": 700, "iterations": 12}
        for change, options in ablations.CHANGES.items():
            run = self.fast("trec", **short, **options)
            print_row(
                change, f"{run['loss']:.3f}", f"{run['accuracy']:.1%}", f"{run['unrelated']:.2f}"
            )


PARTS = ("table", "seeds", "skew", "parts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument(
        "--tasks", nargs="+", choices=SUITE, default=[n for n in SUITE if n != UNTOUCHED]
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--time-factor", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, help="In place of a time budget.")
    suite = Suite(arguments := parser.parse_args())
    for part in arguments.only:
        getattr(suite, part)()


if __name__ == "__main__":
    main()
