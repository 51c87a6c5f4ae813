"""The files that repeat a ledger's metrics: metrics.jsonl, and events for TensorBoard."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from zo_fed.errors import StorageError
from zo_fed.federation.ledger import Ledger, Line
from zo_fed.report import tensorboard

METRICS, EVENTS = "metrics.jsonl", "tensorboard"


class Views:
    def __init__(self, folder: Path, ledger: Ledger, *, events: bool) -> None:
        self._metrics, self._ledger = folder / METRICS, ledger
        # A new name at each start, as a TensorBoard that is watching reads no file twice.
        name = f"events.out.tfevents.{time.time_ns()}.zo-fed"
        self._events = folder / EVENTS / name if events else None
        # Lines are only ever appended, each after its commit, so a file of this size is whole.
        size = self._metrics.stat().st_size if self._metrics.exists() else -1
        self._whole = ledger.size_of_lines() == size and ledger.rounds

    def open(self) -> None:
        """Make them equal to the ledger."""
        if not self._whole:
            replace(self._metrics, self._ledger.lines())
        self._write_events()

    def add(self, line: Line) -> None:
        _write(self._metrics, "ab", [f"{json.dumps(line)}\n".encode()])
        if self._events:
            _write(self._events, "ab", [tensorboard.record(line)])

    def close(self) -> None:
        """Put late scores in their places."""
        replace(self._metrics, self._ledger.lines())
        self._write_events()

    def _write_events(self) -> None:
        if self._events and not self._events.exists():
            with _storing(folder := self._events.parent):
                folder.mkdir(0o700, exist_ok=True)
                for old in folder.glob("events.out.tfevents.*.zo-fed"):
                    old.unlink()
            _write(self._events, "wb", tensorboard.records(map(json.loads, self._ledger.lines())))


def replace(path: Path, content: Iterable[bytes]) -> None:
    """Write a file of the run folder, whole or not at all."""
    draft = path.with_name(f".{path.name.lstrip('.')}.partial")
    try:
        _write(draft, "wb", content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, give its space back


def _write(path: Path, mode: str, content: Iterable[bytes]) -> None:
    """A new file is its owner's alone, whatever the folder allows."""
    with _storing(path), open(path, mode, opener=partial(os.open, mode=0o600)) as file:
        file.writelines(content)


@contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(path, error.strerror) from None
