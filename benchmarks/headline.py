"""python -m benchmarks.headline --data-root DIR

Draws the README's figure: accuracy on SST-2 against training time, for DistilGPT2. `fast` and RGE
have the leaderboard's settings, and get the time that backpropagation took. It runs what
results/curves.json lacks, which is about 11 minutes on two cores if that is everything.
"""

import argparse
from itertools import accumulate
from pathlib import Path

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.backpropagation import FineTuning
from benchmarks.curves import curve, keep, stored
from benchmarks.runs import print_header, print_row

ROOT = Path(__file__).parents[1]
MODEL, CONFIGS = "distilbert/distilgpt2", ROOT / "configs/leaderboard/sst2-distilgpt2"
BACKPROPAGATION = "headline backpropagation"
# Steps or rounds between two scores.
EVERY = 20
# For backpropagation, which makes 100 steps of them.
EXAMPLES = 3200


def backpropagation(data: Path) -> list[dict]:
    if BACKPROPAGATION not in stored():
        tuning = FineTuning(MODEL, data, "sst2")
        points = [
            {"round": step, "forward_passes": step, "seconds": seconds} | tuning.validate()
            for step, seconds in enumerate(accumulate(tuning.steps(EXAMPLES), initial=0))
            if step % EVERY == 0
        ]
        keep(BACKPROPAGATION, points)
    return stored()[BACKPROPAGATION]


def federated(method: str, data: Path, seconds: float) -> list[dict]:
    config = yaml.safe_load((CONFIGS / f"{method}.yaml").read_text())
    options = {key.replace("-", "_"): value for key, value in config.items()}
    options |= {"pass_budget": None, "time_budget": int(seconds), "eval_iterations": EVERY}
    return curve(f"headline {method}", **options, data_dir=data / "sst2")


def draw(curves: dict[str, list[dict]]) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    panel = figure.subplots()
    for name, points in curves.items():
        panel.plot("seconds", "accuracy", ".-", label=name, data=by_column(points))
    panel.set(xlabel="Training time on two CPU cores (s)", ylabel="SST-2 validation accuracy")
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    figure.savefig(ROOT / "docs/accuracy.png", dpi=110)


def by_column(points: list[dict]) -> dict[str, list]:
    return {name: [point[name] for point in points] for name in points[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    data = parser.parse_args().data_root
    reference = backpropagation(data)
    curves = {
        "Backpropagation, all data in one place": reference,
        "zo-fed, --method=fast": federated("fast", data, reference[-1]["seconds"]),
        "zo-fed, --method=rge (DeComFL)": federated("rge", data, reference[-1]["seconds"]),
    }
    draw(curves)
    print_header("Method", "Seconds", "Accuracy")
    for name, points in curves.items():
        print_row(name, f"{points[-1]['seconds']:.0f}", f"{points[-1]['accuracy']:.1%}")


if __name__ == "__main__":
    main()
