"""python -m benchmarks.families --model NAME --data-dir SST2_DIR

RGE with each family of directions, on a slice of the training split, for docs/method.md. The rate
is the best of four for Gaussian directions. It runs what results/curves.json lacks.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.curves import curve, tuning_slice
from benchmarks.runs import print_header, print_row

RATES = (2.5e-6, 5e-6, 1e-5, 2e-5)


def final(points: list[dict], metric: str) -> float:
    """The mean of the last three evaluations."""
    return fmean(point[metric] for point in points[-3:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="DistilGPT2's weights, in OPT's layout.")
    parser.add_argument("--data-dir", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = tuning_slice(arguments.data_dir, Path(folder))
        options = {"large_model": arguments.model, "data_dir": data, "iterations": 100}
        trials = {lr: curve(f"sweep {lr:g}", **options, lr=lr) for lr in RATES}
        best = min(RATES, key=lambda lr: final(trials[lr], "loss"))
        curves = {"gaussian": trials[best]}
        for family in ("rademacher", "lowrank"):
            curves[family] = curve(family, **options, lr=best, perturbation=family)
    print_header(f"Family, at a rate of {best:g}", "Time", "Loss", "Accuracy")
    for family, points in curves.items():
        loss, accuracy = final(points, "loss"), final(points, "accuracy")
        print_row(family, f"{points[-1]['seconds']:.0f} s", f"{loss:.3f}", f"{accuracy:.1%}")


if __name__ == "__main__":
    main()
