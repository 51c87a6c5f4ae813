"""The tables of a report, as text: a header, then rows."""

import csv
import io
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from rich import filesize

from zo_fed.config.section import flag
from zo_fed.report.records import COSTS, NOT_METRICS, Group, Record, differing, shown, stacked
from zo_fed.report.sheets import as_cell
from zo_fed.zo.options import NO_LIMIT
from zo_fed.zo.terms import Array

Table = list[list[str]]

_TITLES = {"f1": "F1", "macro_f1": "macro F1", "rouge_l": "ROUGE-L"}
# A row that begins with [ or * would be taken for an argument of the row above.
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "\n": " "}
)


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
        *map(_heading, metrics),
        "Loss",
        "Passes",
        "Time",
        "Bytes",
    ]
    tested = (metrics or ["loss"]) if any(r.test for g in groups for r in g.records) else []
    has_best = any(record.best for group in groups for record in group.records)
    best = ["Best round", *(f"Best {title(n)}" for n in metrics or ["loss"])] if has_best else []
    table = [["Case", "Runs", *figures, *best, *(f"Test {title(name)}" for name in tested)]]
    for group in groups:
        diverged = len(group.records) - len(group.sound)
        runs = (
            f"{len(group.sound)} ({diverged} more diverged)" if diverged else str(len(group.sound))
        )
        cells = _final_figures(group.sound, metrics) if group.sound else []
        picked = [record.best for record in group.sound]
        bests = [_mean_of(picked, name) for name in ["round", *(metrics or ["loss"])] if has_best]
        tests = [_mean_of([record.test for record in group.sound], name) for name in tested]
        table.append([group.label, runs, *(cells or [""] * len(figures)), *bests, *tests])
    return table


def _mean_of(lines: Sequence[Mapping[str, Any] | None], name: str) -> str:
    """Only once all the runs have one, so that it is a mean over the same runs as the others."""
    values = [line[name] for line in lines if line and name in line]
    if not values or len(values) < len(lines):
        return ""
    return f"{np.mean(values):,.0f}" if name == "round" else _figure(name, np.array(values))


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
    return [["Case", *map(flag, names)], *rows] if names else []


def common(groups: Sequence[Group]) -> Table:
    options, others = groups[0].options, differing(groups)
    names = [name for name in options if name not in others]
    return [["Option", "Value"], *([flag(name), shown(options[name])] for name in names)]


def of_rounds(done: int, last: int) -> str:
    return f"{done:,}" if last == NO_LIMIT else f"{done:,} of {last:,}"


def runs(groups: Sequence[Group]) -> Table:
    return [["Run", "Case", "Seed", "State", "Rounds"]] + [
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


def classes(score: Mapping[str, Any]) -> Table:
    return [["Class", "Precision", "Recall", "Examples"]] + [
        [
            own["label"],
            *("" if own[name] is None else f"{own[name]:.1%}" for name in ("precision", "recall")),
            f"{own['examples']:,}",
        ]
        for own in score["classes"]
    ]


def confusion(score: Mapping[str, Any]) -> Table:
    """With many classes, the columns have only the numbers of the rows."""
    names = [own["label"] for own in score["classes"]]
    columns = names
    if len(names) > 12:
        columns = [str(number) for number in range(1, len(names) + 1)]
        names = [f"{number}. {name}" for number, name in zip(columns, names, strict=True)]
    rows = zip(names, score["confusion"], strict=True)
    return [["True, predicted", *columns], *([n, *(str(c or "") for c in row)] for n, row in rows)]


def sites(score: Mapping[str, Any]) -> Table:
    names = [*(name for name in score["sites"][0] if name not in (*NOT_METRICS, "client")), "loss"]
    return [["Client", "Examples", *map(_heading, names)]] + [
        [
            *(str(own["client"]), f"{own['examples']:,}"),
            *(_mean_of([own], name) if own["examples"] else "" for name in names),
        ]
        for own in score["sites"]
    ]


def as_csv(table: Table) -> str:
    csv.writer(text := io.StringIO()).writerows(map(as_cell, row) for row in table)
    return text.getvalue()


def as_latex(table: Table) -> str:
    """For the booktabs package."""
    head, *rows = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in table)
    columns = "l" + "r" * (len(table[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _heading(metric: str) -> str:
    return title(metric)[0].upper() + title(metric)[1:]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(lines)
