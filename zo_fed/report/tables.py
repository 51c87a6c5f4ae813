"""The tables of a report, as text: a header, then rows."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from rich import filesize

from zo_fed.config.section import flag
from zo_fed.report.records import COSTS, Group, Record, differing, shown, stacked
from zo_fed.zo.options import NO_LIMIT
from zo_fed.zo.terms import Array

Table = list[list[str]]

_TITLES = {"f1": "F1", "rouge_l": "ROUGE-L"}


def title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " "))


def is_share(figure: str) -> bool:
    """A loss and a reward have scales of their own."""
    return figure not in ("loss", "reward")


def metrics_of(groups: Sequence[Group]) -> list[str]:
    names = {name for group in groups for record in group.records for name in record.validation}
    return sorted(names - {*COSTS, "loss"})


def results(groups: Sequence[Group]) -> Table:
    """Each group at the last evaluation that its runs share, or without one at their last round."""
    metrics = metrics_of(groups)
    figures = [
        "Round",
        *(title(n)[0].upper() + title(n)[1:] for n in metrics),
        "Loss",
        "Passes",
        "Time",
        "Bytes",
    ]
    tested = (metrics or ["loss"]) if any(r.test for g in groups for r in g.records) else []
    table = [["Options", "Runs", *figures, *(f"Test {title(name)}" for name in tested)]]
    for group in groups:
        diverged = len(group.records) - len(group.sound)
        runs = (
            f"{len(group.sound)} ({diverged} more diverged)" if diverged else str(len(group.sound))
        )
        cells = _final_figures(group.sound, metrics) if group.sound else []
        tests = [_test_figure(group.sound, name) for name in tested]
        table.append([group.label, runs, *(cells or [""] * len(figures)), *tests])
    return table


def _test_figure(records: Sequence[Record], name: str) -> str:
    """Only once all the runs have one, so that it is a mean over the same runs as the others."""
    values = [record.test[name] for record in records if record.test and name in record.test]
    return _figure(name, np.array(values)) if values and len(values) == len(records) else ""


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
        *(_figure(name, last[name]) if name in last else "" for name in metrics),
        _spread(last["loss"], 3) + note,
        f"{last['forward_passes'].mean():,.0f}",
        f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds))),
        filesize.decimal(round(last["bytes"].mean())),
    ]


def _figure(name: str, values: Array) -> str:
    return f"{_spread(100 * values, 1)} %" if is_share(name) else _spread(values, 3)


def _spread(values: Array, digits: int) -> str:
    mean = f"{values.mean():.{digits}f}"
    return f"{mean} ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else mean


def differences(groups: Sequence[Group]) -> Table:
    names = differing(groups)
    rows = [[group.label, *(shown(group.options.get(name)) for name in names)] for group in groups]
    return [["Options", *map(flag, names)], *rows] if names else []


def common(groups: Sequence[Group]) -> Table:
    options, others = groups[0].options, differing(groups)
    names = [name for name in options if name not in others]
    return [["Option", "Value"], *([flag(name), shown(options[name])] for name in names)]


def of_rounds(done: int, last: int) -> str:
    return f"{done:,}" if last == NO_LIMIT else f"{done:,} of {last:,}"


def runs(groups: Sequence[Group]) -> Table:
    return [["Run", "Options", "Seed", "State", "Rounds"]] + [
        [
            *(record.name, group.label, str(record.options["seed"]), record.state),
            of_rounds(record.rounds, record.options["iterations"]),
        ]
        for group in groups
        for record in group.records
    ]


def clients(record: Record) -> Table:
    """Those that have contributed."""
    return [["Client", "Rounds", "Share of rounds", "Seconds a reply"]] + [
        [
            *(str(id), f"{client.rounds:,}", f"{client.rounds / record.rounds:.0%}"),
            f"{client.seconds / client.timed:.3g}" if client.timed else "",
        ]
        for id, client in record.clients.items()
    ]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(lines)
