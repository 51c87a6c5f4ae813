"""python -m benchmarks.leaderboard --data-root DIR [--model NAME] [--tasks ...] [--seeds ...]

Every method at the same number of forward passes, after the same search for its rate. DIR has a
folder of each task's name, with its train and validation files. The same command resumes.

The search is a `zo-fed sweep` on a slice of the training split. Its winners are written as configs,
and each is then run from that file, in a process of its own, on the real validation split.
"""

import argparse
import csv
import json
import math
import multiprocessing
import random
import shutil
import subprocess
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, stdev

import torch
import yaml
from rich import filesize

from benchmarks.curves import tuning_slice
from benchmarks.runs import peak_megabytes, print_header, print_row, read_lines
from benchmarks.specs import spec_of
from benchmarks.suite_tasks import SUITE, UNTOUCHED, rows_of
from zo_fed.cli import main as command
from zo_fed.config.files import as_yaml
from zo_fed.config.local import Local
from zo_fed.engine.hardware import choose_hardware
from zo_fed.methods import calibration
from zo_fed.methods.method import Plan
from zo_fed.methods.table import METHODS
from zo_fed.participant.client import Client, Workspace
from zo_fed.participant.replica import Replica
from zo_fed.report import tables
from zo_fed.store.ledger import Ledger
from zo_fed.tasks.shares import Shares

# A method's own default rate is tried times and over this. If either wins, one further step is too.
STEP = 4
# A search run has this share of the budget, and is scored by its loss on this many training rows.
SEARCH_SHARE, SEARCH_ROWS, SEARCH_TEXTS = 1 / 3, 256, 32
# A pass with its backward pass costs about this many forward passes, and is charged as that.
BACKPROPAGATION_COST = 3
# An example of generation is several times as long, so it gets this share of the passes.
GENERATION_SHARE = 1 / 5
ZERO_SHOT = "zero-shot"


def in_new_process(function: Callable, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def kept(file: Path, measure: Callable[[], dict]) -> dict:
    if not file.exists():
        (draft := file.with_suffix(".partial")).write_text(json.dumps(measure()))
        draft.replace(file)
    return json.loads(file.read_text())


def calibrate(options: dict, data: Path, local: dict) -> tuple[calibration.Calibration, int]:
    """What two clients measure, and the number of trained weights."""
    spec = spec_of(**options)
    replica = Replica(spec, choose_hardware(spec.model_dtype, Local(**local)))
    workspace = Workspace.of(spec, replica, Shares(spec, data, replica.learner.tokenizer))
    rows = [calibration.measure(Client(workspace, id, Plan(0, 0)), spec)[0] for id in range(2)]
    measured = calibration.Calibration(*map(fmean, zip(*rows, strict=True)))
    return measured, sum(tensor.numel() for tensor in replica.trained("").values())


def default_rates(settings: dict[str, dict], data: Path, local: dict) -> dict[str, dict]:
    """What each method would calibrate, charged to none.

    RGE's measurement serves all methods but those whose mask or scaling changes the curvature.
    """
    (plain, size), rates = calibrate(settings["rge"], data, local), {}
    for name, options in settings.items():
        method = (own := spec_of(**options)).new_method()
        scaled = own.lr is None and method.family().scaling
        measured = calibrate(options, data, local)[0] if scaled else plain
        rates[name] = {"lr": rounded(own.lr or method.learning_rate(measured))}
        if hasattr(method, "default_rate"):  # an adaptive server undoes the clients' rate
            rates[name]["server_lr"] = rounded(method.default_rate(size))
    return rates


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def measured_run(words: list[str], folder: Path) -> dict:
    with folder.with_suffix(".log").open("w") as log, redirect_stdout(log):
        try:
            command(["simulate", *words, f"--output-dir={folder}"])
        except SystemExit:
            if not (folder / "diverged.txt").exists():
                raise RuntimeError(f"{folder} failed") from None
            return {}
    rounds, scores = read_lines(folder)
    last = rounds[-1] if rounds else dict.fromkeys(("forward_passes", "bytes_up", "bytes_down"), 0)
    return {
        **{name: scores[-1][name] for name in ("round", "loss", "accuracy")},
        "forward_passes": last["forward_passes"],
        "seconds": sum(line["seconds"] for line in rounds),
        "bytes": last["bytes_up"] + last["bytes_down"],
        "megabytes": torch.cuda.max_memory_allocated() / 1e6 or peak_megabytes(),
    }


class Contest:
    """On one task."""

    def __init__(self, task: str, arguments: argparse.Namespace) -> None:
        self.task, self.arguments, self.generates = task, arguments, SUITE[task].answers is None
        self.name = f"{task}-{Path(arguments.model).name.lower()}"
        self.folder = arguments.out / f"{self.name}-{arguments.passes}"
        self.local = {"threads": arguments.threads} if arguments.threads else {}

    def settings(self, name: str, share: float = 1) -> dict:
        """Each method has its own defaults, but for the batch and the schedule."""
        passes = self.arguments.passes * share * (GENERATION_SHARE if self.generates else 1)
        passes /= BACKPROPAGATION_COST if METHODS[name].backpropagates else 1
        options = {"dataset": self.task, "large_model": self.arguments.model, "method": name}
        options |= {"pass_budget": int(passes), "lr_schedule": "linear", "eval_iterations": 10**6}
        if name != "fast":  # which solves for its whole batch, so that is part of the method
            options["train_batch_size"] = 4 if self.generates else 16
        if name == "fedkseed":  # its 200 steps on single examples would be a single, slow round
            options["local_update_steps"] = 4
        return options | ({"max_new_tokens": 1} if self.generates else {})  # the score is the loss

    def run(self) -> dict[str, list[dict]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        winners = kept(self.folder / "winners.json", self.search)
        untrained = {"dataset": self.task, "large_model": self.arguments.model, "iterations": 0}
        configs = {ZERO_SHOT: untrained | ({"max_new_tokens": 1} if self.generates else {})}
        configs |= {name: self.settings(name) | rates for name, rates in winners.items()}

        def finals(name: str) -> list[dict]:
            seeds = self.arguments.seeds[:1] if name == ZERO_SHOT else self.arguments.seeds
            return [self.final(name, configs[name], seed) for seed in seeds]

        return dict(zip(configs, self.side_by_side(finals, configs), strict=True))

    def side_by_side(self, function: Callable, items: Iterable) -> list:
        with ThreadPoolExecutor(self.arguments.jobs) as jobs:
            return list(jobs.map(function, items))

    def search(self) -> dict[str, dict]:
        data, settings = self.write_slice(), {n: self.settings(n) for n in self.arguments.methods}
        settings.setdefault("rge", self.settings("rge"))
        defaults = kept(
            self.folder / "defaults.json",
            lambda: in_new_process(default_rates, settings, data, self.local),
        )

        def rates(name: str, power: int) -> dict:
            *_, searched = defaults[name]
            return defaults[name] | {searched: rounded(defaults[name][searched] * STEP**power)}

        def sweep(stage: str, powers: dict[str, list[int]]) -> dict:
            cases = {
                f"{name} {power}": self.settings(name, SEARCH_SHARE) | rates(name, power)
                for name in powers
                for power in powers[name]
            }
            jobs, listed = min(self.arguments.jobs, len(cases)), list(cases.items())

            def part(job: int) -> dict:
                return self.losses(f"{stage}-{job}-of-{jobs}", dict(listed[job::jobs]), data)

            return kept(
                self.folder / f"{stage}.json",
                lambda: dict(ChainMap(*self.side_by_side(part, range(jobs)))),
            )

        def best(name: str) -> int:
            tried = [power for power in range(-2, 3) if f"{name} {power}" in losses]
            return min(tried, key=lambda power: (losses[f"{name} {power}"], abs(power)))

        losses = sweep("search", dict.fromkeys(self.arguments.methods, (-1, 0, 1)))
        if further := {name: [2 * best(name)] for name in self.arguments.methods if best(name)}:
            losses |= sweep("further", further)
        return {name: rates(name, best(name)) for name in self.arguments.methods}

    def losses(self, stage: str, cases: dict[str, dict], data: Path) -> dict[str, float]:
        folder, file = self.folder / stage, self.folder / f"{stage}.yaml"
        labelled = [{"label": label} | options for label, options in cases.items()]
        examples = SEARCH_TEXTS if self.generates else SEARCH_ROWS
        grid = {"data_dir": str(data), "eval_examples": examples, "cases": labelled} | self.local
        file.write_text(yaml.safe_dump(grid))
        with folder.with_suffix(".log").open("w") as log:
            words = [sys.executable, "-m", "zo_fed", "sweep", file, f"--output-dir={folder}"]
            subprocess.run(words, stdout=log, stderr=log, check=True)
        found = {}
        for run in folder.glob("*/ledger.sqlite"):
            shutil.rmtree(run.parent / "weights", ignore_errors=True)  # up to a gigabyte each
            with Ledger(run.parent) as ledger:
                last = None if ledger.fact("diverged") else ledger.score_line(ledger.rounds)
                found[ledger.spec()["label"]] = last["loss"] if last else math.inf
        return found

    def write_slice(self) -> Path:
        """The training split alone, with some of it as validation. No input is on both sides."""
        folder, data = self.folder / "slice", self.arguments.data_root
        if self.task == "sst2":  # whose rows are phrases of one another
            return tuning_slice(data / "sst2", folder)
        rows = rows_of(data, self.task, "train")
        inputs = [next(iter(row.values())) for row in rows]
        distinct = sorted(set(inputs))
        held = set(random.Random(0).sample(distinct, min(SEARCH_ROWS, len(distinct) // 5)))
        folder.mkdir(exist_ok=True)
        for split in ("train", "validation"):
            with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
                (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
                pairs = zip(rows, inputs, strict=True)
                writer.writerows(row for row, own in pairs if (own in held) != (split == "train"))
        return folder

    def final(self, name: str, options: dict, seed: int) -> dict:
        file = self.arguments.configs / self.name / f"{name}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        head = f"# zo-fed simulate --config configs/leaderboard/{self.name}/{name}.yaml\n"
        sample = {"eval_examples": self.arguments.texts} if self.generates else {}
        file.write_text(head + as_yaml({"label": name} | options | sample))
        folder = self.folder / "final" / f"{name}-{seed}"
        folder.parent.mkdir(exist_ok=True)
        flags = {"config": file, "data-dir": self.arguments.data_root / self.task, "seed": seed}
        words = [f"--{flag}={value}" for flag, value in (flags | self.local).items()]
        result = kept(
            folder.with_suffix(".json"), lambda: in_new_process(measured_run, words, folder)
        )
        shutil.rmtree(folder / "weights", ignore_errors=True)
        return result | {"rate": options.get("server_lr", options.get("lr"))}

    def table(self, results: dict[str, list[dict]]) -> tables.Table:
        """Best first. A method that diverged with any seed comes last."""
        rows = []
        for name, runs in results.items():
            rate = f"{runs[0]['rate']:g}" if runs[0]["rate"] else ""
            if not all("loss" in run for run in runs):
                rows.append((math.inf, [name, rate, "", "diverged", *[""] * 5]))
                continue
            mean = {key: fmean(run[key] for run in runs) for key in runs[0] if key != "rate"}
            cells = [
                "" if self.generates else f"{spread([100 * run['accuracy'] for run in runs], 1)} %",
                spread([run["loss"] for run in runs], 3),
                *(f"{mean[key]:,.0f}" for key in ("round", "forward_passes", "seconds")),
                filesize.decimal(round(mean["bytes"])),
                f"{mean['megabytes'] / 1000:.1f} GB",
            ]
            rows.append((mean["loss"], [name, rate, *cells]))
        head = [
            "Method",
            "Rate",
            "Accuracy",
            "Loss",
            "Rounds",
            "Passes",
            "Seconds",
            "Sent",
            "Memory",
        ]
        table = [head, *(cells for _, cells in sorted(rows))]
        return [[*row[:2], *row[3:]] for row in table] if self.generates else table


def spread(values: list[float], digits: int) -> str:
    deviation = f" ± {stdev(values):.{digits}f}" if values[1:] else ""
    return f"{fmean(values):.{digits}f}{deviation}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = [name for name in SUITE if name != UNTOUCHED]
    parser.add_argument("--data-root", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=["sst2", "trec", "e2e"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[365])
    parser.add_argument("--passes", type=int, default=4800, help="The budget of a final run.")
    parser.add_argument("--texts", type=int, default=100, help="Validation rows in generation.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs that go side by side.")
    parser.add_argument("--threads", type=int, help="For each of those.")
    parser.add_argument("--out", type=Path, default=Path("runs/leaderboard"))
    parser.add_argument("--configs", type=Path, default=Path("configs/leaderboard"))
    arguments = parser.parse_args()
    for contest in (Contest(task, arguments) for task in arguments.tasks):
        head, *rows = table = contest.table(contest.run())
        (contest.folder / "results.csv").write_text(tables.as_csv(table), "utf-8", newline="")
        (contest.folder / "results.tex").write_text(tables.as_latex(table), "utf-8")
        print(f"\n## {contest.name}")
        print_header(*head)
        for row in rows:
            print_row(*row)


if __name__ == "__main__":
    main()
