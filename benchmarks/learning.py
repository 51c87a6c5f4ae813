"""python -m benchmarks.learning --model NAME --data-dir SST2_DIR [--only PART ...]

`fast` beside tuned RGE, for docs/fast.md, and the families of directions, for docs/method.md. It
runs what results/curves.json lacks, about 40 minutes on two cores if that is everything.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.curves import curve, tuning_slice
from benchmarks.plot import draw
from benchmarks.runs import print_header, print_row

SEEDS = (365, 1, 2)
RATES = (2.5e-6, 5e-6, 1e-5, 2e-5)
FIGURES = ("forward_passes", "seconds", "loss", "accuracy")


def smoothed(points: list[dict]) -> list[dict]:
    """Each point with the mean loss and accuracy of the last three evaluations."""
    return [
        point
        | {k: fmean(p[k] for p in points[max(0, n - 2) : n + 1]) for k in ("loss", "accuracy")}
        for n, point in enumerate(points)
    ]


def middle(points: list[dict]) -> dict:
    return {name: median(point[name] for point in points) for name in FIGURES}


def final(*curves: list[dict]) -> dict:
    return middle([smoothed(points)[-1] for points in curves])


def first_beyond(goal: dict, points: list[dict]) -> dict:
    """The first point that matches a goal's loss and accuracy; infinite if none does."""
    there = (p for p in points if p["loss"] <= goal["loss"] and p["accuracy"] >= goal["accuracy"])
    return next(there, dict.fromkeys(FIGURES, float("inf")))


def show(name: str, point: dict) -> None:
    passes, seconds, loss, accuracy = (point[figure] for figure in FIGURES)
    print_row(name, f"{passes:,.0f}", f"{seconds:.0f} s", f"{loss:.3f}", f"{accuracy:.1%}")


class Study:
    def __init__(self, model: str, data: Path, tuning: Path) -> None:
        self.real = {"large_model": model, "data_dir": data}
        self.tuning = {"large_model": model, "data_dir": tuning}
        self.trials = {
            lr: curve(f"sweep {lr:g}", **self.tuning, iterations=100, lr=lr) for lr in RATES
        }
        self.lr = min(RATES, key=lambda lr: final(self.trials[lr])["loss"])

    def sweep(self) -> None:
        for lr, points in self.trials.items():
            show(f"RGE, lr {lr:g}", final(points))

    def headline(self) -> None:
        seeds = ({"seed": seed, "iterations": 300, "lr": self.lr} for seed in SEEDS)
        baseline = [curve(f"rge {own['seed']}", **self.real, **own) for own in seeds]
        # Its first evaluation is already near its last.
        levelled = middle([points[1] for points in baseline])
        budget = round(levelled["forward_passes"])
        fast = curve("fast", **self.real, method="fast", pass_budget=budget, eval_iterations=3)
        show(f"RGE, lr {self.lr:g}, on levelling off", levelled)
        show("RGE, after 300 rounds", final(*baseline))
        show("`fast`, on first passing that", first_beyond(levelled, fast))
        show("`fast`, at as many passes", fast[-1])
        draw({"RGE": baseline, "fast": [fast]})

    def families(self) -> None:
        show("gaussian", final(self.trials[self.lr]))
        for family in ("rademacher", "lowrank"):
            show(
                family,
                final(
                    curve(family, **self.tuning, iterations=100, lr=self.lr, perturbation=family)
                ),
            )


PARTS = ("sweep", "headline", "families")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="DistilGPT2's weights, in OPT's layout.")
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tuning = tuning_slice(arguments.data_dir, Path(folder))
        study = Study(arguments.model, arguments.data_dir, tuning)
        for part in arguments.only:
            print_header(part, "Forward passes", "Time", "Loss", "Accuracy")
            getattr(study, part)()


if __name__ == "__main__":
    main()
