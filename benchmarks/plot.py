"""The plot of docs/fast.md, for `python -m benchmarks.learning`."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

PLOT = Path(__file__).parents[1] / "docs" / "accuracy.png"
AXES = {"forward_passes": "Forward passes", "seconds": "Training time on two cores (s)"}


def draw(methods: dict[str, list[list[dict]]]) -> None:
    """For each method, the median over its seeds' curves, in a band from lowest to highest."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (cost, label) in zip(panels, AXES.items(), strict=True):
        for name, curves in methods.items():
            columns = list(zip(*curves, strict=True))
            x = [median(point[cost] for point in column) for column in columns]
            y = [[point["accuracy"] for point in column] for column in columns]
            panel.plot(x, list(map(median, y)), marker=".", label=name)
            panel.fill_between(x, list(map(min, y)), list(map(max, y)), alpha=0.2)
        panel.set_xlabel(label)
        panel.grid(alpha=0.3)
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].set_ylabel("SST-2 validation accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[1].legend(loc="lower right")
    figure.savefig(PLOT, dpi=110)
