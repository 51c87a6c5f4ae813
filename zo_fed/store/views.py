"""What repeats a ledger's metrics: metrics.jsonl, TensorBoard's events, and trackers."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from zo_fed.config.local import Local
from zo_fed.errors import require
from zo_fed.report import tensorboard
from zo_fed.report.trackers import Tracker
from zo_fed.store.files import append, replace, storing
from zo_fed.store.ledger import Ledger, Line

METRICS, EVENTS = "metrics.jsonl", "tensorboard"


class Views:
    def __init__(self, folder: Path, ledger: Ledger, local: Local) -> None:
        self._metrics, self._ledger = folder / METRICS, ledger
        self._tracker = Tracker(local.report_to, folder, ledger.run) if local.report_to else None
        # Each is told every new line.
        self.listeners: list[Callable[[Line], object]] = []
        if local.log_to_tensorboard:
            require("tensorboard", "tensorboard", "--log-to-tensorboard")
        # A new name at each start, as a TensorBoard that is watching reads no file twice.
        name = f"events.out.tfevents.{time.time_ns()}.zo-fed"
        self._events = folder / EVENTS / name if local.log_to_tensorboard else None
        # Lines are only ever appended, each after its commit, so a file of this size is whole.
        size = self._metrics.stat().st_size if self._metrics.exists() else -1
        self._whole = ledger.size_of_lines() == size and ledger.rounds

    def open(self) -> None:
        """Make them equal to the ledger."""
        if not self._whole:
            replace(self._metrics, self._ledger.lines())
        self._write_events()
        self._start_tracker()

    def add(self, line: Line) -> None:
        append(self._metrics, [f"{json.dumps(line)}\n".encode()])
        if self._events:
            append(self._events, [tensorboard.record(line)])
        for listener in self.listeners:
            listener(line)

    def close(self) -> None:
        """Put late scores in the order of rounds."""
        replace(self._metrics, self._ledger.lines())
        self._write_events()
        self._start_tracker()
        self.stop_tracker(finished=True)

    def stop_tracker(self, *, finished: bool) -> None:
        if tracker := self._tracker:
            self._tracker = None
            tracker.stop(finished=finished)

    def _start_tracker(self) -> None:
        if self._tracker and not self._tracker.started:
            self._tracker.start(self._ledger.spec(), map(json.loads, self._ledger.lines()))
            self.listeners.append(self._tracker.add)

    def _write_events(self) -> None:
        if self._events and not self._events.exists():
            with storing(folder := self._events.parent):
                folder.mkdir(0o700, exist_ok=True)
                for old in folder.glob("events.out.tfevents.*.zo-fed"):
                    old.unlink()
            append(self._events, tensorboard.records(map(json.loads, self._ledger.lines())))
