"""What a person sees of a run: one progress bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich import filesize, progress

from zo_fed.report import footer, tables
from zo_fed.report.logs import SECONDS_BETWEEN_LINES
from zo_fed.report.records import NOT_METRICS
from zo_fed.report.tables import is_share
from zo_fed.zo.options import NO_LIMIT

log = logging.getLogger(__name__)

# A longer table is left to summary.json and the report.
_MOST_ROWS = 12


def as_text(name: str, value: float) -> str:
    return f"{value:.1%}" if is_share(name) else f"{value:.4g}"


class Progress:
    def __init__(self, done: int, total: int, *, quiet: bool = False) -> None:
        self._first: Mapping[str, Any] | None = None
        self._left = self._loss = self._headline = self.awaited = ""
        self._said, self._next_line, self._next_wait_line = "", 0.0, 0.0
        self._in_place = not quiet and sys.stdout.isatty() and footer.available()
        self._bar = progress.Progress(
            progress.TextColumn("round {task.completed}/{task.fields[last]}"),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}", markup=False),
        )
        self._task = self._bar.add_task(
            "", completed=done, total=total, last="?" if total == NO_LIMIT else total
        )

    def __enter__(self) -> Self:
        footer.show("rounds", self._bar if self._in_place else None)
        return self

    def __exit__(self, *_: object) -> None:
        footer.show("rounds", None)

    def waiting(self, message: str) -> None:
        if message != self.awaited:
            self.awaited = message
            self._show(message)

    def missing(self, first: Sequence[int], count: int) -> None:
        """Say that `count` clients are awaited. While a crowd arrives, not after each one."""
        self.awaited = f"Waiting for {name_clients(first, count)}"
        due = count == len(first) or time.monotonic() >= self._next_wait_line
        if due and self.awaited != self._said:
            self._said, self._next_wait_line = self.awaited, time.monotonic() + 1
            self._show(self.awaited)

    def trained(self, line: Mapping[str, Any], total: int) -> None:
        """With a budget, `total` is an estimate."""
        first = self._first = self._first or line
        elapsed = line["train_seconds"] - first["train_seconds"] + first["seconds"]
        left = elapsed / (line["round"] - first["round"] + 1) * (total - line["round"])
        self._loss, self._left = (
            f"loss {line['loss']:.4f}" if "loss" in line else self._loss,
            f"{timedelta(seconds=round(left))} left",
        )
        self.awaited = self._said = ""
        self._bar.update(self._task, completed=line["round"], total=total, last=total)
        due = time.monotonic() >= self._next_line or line["round"] == total
        if due:
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
        self._show(f"round {line['round']}/{total}  {self._figures()}" if due else None)

    def scored(self, line: Mapping[str, Any], headline: str) -> None:
        texts = {n: f"  {n} {as_text(n, line[n])}" for n in line if n not in NOT_METRICS}
        self._headline, metrics = texts.get(headline, "").strip(), "".join(texts.values())
        self._show(f"eval of round {line['round']}  loss {line['loss']:.4f}{metrics}")

    def _figures(self) -> str:
        return "  ".join(filter(None, [self._loss, self._headline, self._left]))

    def _show(self, line: str | None) -> None:
        self._bar.update(self._task, description=self.awaited or self._figures())
        if line:
            log.log(logging.DEBUG if self._in_place else logging.INFO, "%s", line)


def name_clients(first: Sequence[int], count: int) -> str:
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    return f"client{'s' if count > 1 else ''} {', '.join(map(str, first))}{more}"


def figures_of(line: Mapping[str, Any]) -> str:
    names = ["loss", *(name for name in line if name not in (*NOT_METRICS, "classes", "confusion"))]
    return ", ".join(f"{name} {as_text(name, line[name])}" for name in names)


def _of_best_round(best: Mapping[str, Any], summary: Mapping[str, Any]) -> list[str]:
    lines = ["Stopped early, as --patience ran out."] if summary.get("stopped_early") else []
    if best["round"] != summary["rounds"]:
        lines.append(f"The best round is {best['round']:,}: {figures_of(best)}.")
    if 0 < len(best.get("sites", ())) <= _MOST_ROWS:
        lines += ["", tables.as_text(tables.sites(best)), ""]
    if 2 < len(best.get("classes", ())) <= _MOST_ROWS:
        lines += ["", tables.as_text(tables.classes(best)), ""]
    return lines


def closing_words(
    summary: Mapping[str, Any], before: Mapping[str, Any] | None, headline: str | None, folder: Path
) -> str:
    took = timedelta(seconds=round(summary["train_seconds"]))
    lines = [
        f"Trained {summary['rounds']:,} rounds in {took}, "
        f"with {summary['forward_passes']:,} forward passes."
    ]
    after = summary["final_eval"]
    if after and not summary["rounds"]:
        lines = [f"Scored the untrained model: {figures_of(after)}."]
    elif after and before:
        changes = []
        if headline and headline in after and headline in before:
            first, last = (as_text(headline, line[headline]) for line in (before, after))
            changes.append(f"{headline} {first} before, {last} after")
        changes.append(f"loss {before['loss']:.4f} before, {after['loss']:.4f} after")
        lines.append("; ".join(changes).capitalize() + ".")
        if before.get("clients") != after.get("clients"):
            lines.append("Those two scores are over the rows of different clients.")
    if best := summary.get("best_eval"):
        lines += _of_best_round(best, summary)
    if test := summary.get("test"):
        lines.append(f"On the test split, at round {test['round']:,}: {figures_of(test)}.")
    if any(cut := (summary["cut"], (after or {}).get("cut", 0))):
        lines.append(
            f"Cut the context of {cut[0]:,} examples in training batches and {cut[1]:,} in "
            "validation, to fit --max-length or the model."
        )
    up, down = (filesize.decimal(summary[name]) for name in ("bytes_up", "bytes_down"))
    return "\n".join(
        [*lines, f"Sent {up} to the master and {down} from it.", f"Run folder: {folder}"]
    )
