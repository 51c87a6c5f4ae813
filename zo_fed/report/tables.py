"""The tables of a report, as text: a header, then rows."""

from collections.abc import Sequence
from datetime import timedelta

from rich import filesize

from zo_fed.config.names import flag
from zo_fed.report.records import Group, Record, differing, shown, stacked
from zo_fed.zo.estimators import Array

Table = list[list[str]]

METRICS = {"accuracy": "Accuracy", "f1": "F1", "rouge_l": "ROUGE-L"}


def metrics_of(groups: Sequence[Group]) -> list[str]:
    curves = [record.validation for group in groups for record in group.records]
    return [name for name in METRICS if any(name in curve for curve in curves)]


def results(groups: Sequence[Group]) -> Table:
    """Each group at the last evaluation that its runs share, or without one at their last round."""
    metrics = metrics_of(groups)
    figures = ["Round", *(METRICS[name] for name in metrics), "Loss", "Passes", "Time", "Bytes"]
    table = [["Options", "Runs", *figures]]
    for group in groups:
        diverged = len(group.records) - len(group.sound)
        runs = f"{len(group.sound)}{f' ({diverged} more diverged)' * bool(diverged)}"
        cells = _final_figures(group.sound, metrics) if group.sound else []
        table.append([group.label, runs, *(cells or [""] * len(figures))])
    return table


def _final_figures(records: Sequence[Record], metrics: Sequence[str]) -> list[str]:
    curves, note = stacked([record.validation for record in records]), ""
    if not curves["round"].size:
        curves, note = stacked([record.training for record in records]), " (training)"
    if not curves["round"].size:
        return []
    last = {name: values[:, -1] for name, values in curves.items()}
    seconds = last["seconds"].mean()
    return [
        f"{last['round'][0]:,.0f}",
        *(f"{_spread(100 * last[name], 1)} %" if name in last else "" for name in metrics),
        _spread(last["loss"], 3) + note,
        f"{last['forward_passes'].mean():,.0f}",
        f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds))),
        filesize.decimal(round(last["bytes"].mean())),
    ]


def _spread(values: Array, digits: int) -> str:
    mean = f"{values.mean():.{digits}f}"
    return f"{mean} ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else mean


def differences(groups: Sequence[Group]) -> Table:
    names = differing(groups)
    rows = [[group.label, *(shown(group.options[name]) for name in names)] for group in groups]
    return [["Options", *map(flag, names)], *rows] if names else []


def common(groups: Sequence[Group]) -> Table:
    options, others = groups[0].options, differing(groups)
    names = [name for name in options if name not in others and options[name] is not None]
    return [["Option", "Value"], *([flag(name), shown(options[name])] for name in names)]


def runs(groups: Sequence[Group]) -> Table:
    return [["Run", "Options", "Seed", "State", "Rounds"]] + [
        [
            *(record.name, group.label, str(record.options["seed"]), record.state),
            f"{record.rounds:,} of {record.options['iterations']:,}",
        ]
        for group in groups
        for record in group.records
    ]


def clients(record: Record) -> Table:
    """Those that have contributed."""
    return [["Client", "Rounds", "Share of rounds", "Seconds a reply"]] + [
        [
            *(str(place), f"{client.rounds:,}", f"{client.rounds / record.rounds:.0%}"),
            f"{client.seconds / client.timed:.3g}" if client.timed else "",
        ]
        for place, client in record.clients.items()
    ]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(lines)
