"""Where the package's log records go: the screen, and a file for each role."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.text import Text

from zo_fed.errors import InputError
from zo_fed.report import footer

# Of a record that says how a wait is going, and that the next such one replaces. An empty one ends
# the wait. A record's `speaker`, if it has one, keeps several processes' waits apart.
PROGRESS = 15
logging.addLevelName(PROGRESS, "PROGRESS")
SECONDS_BETWEEN_LINES = 5

_PACKAGE = logging.getLogger("zo_fed")
_PACKAGE.setLevel(logging.DEBUG)  # each handler has its own level
# Some libraries give the root logger a handler, which would then print every debugging record.
_PACKAGE.propagate = False


class _Screen(logging.Handler):
    _next_progress = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno == PROGRESS:
            if footer.available():
                row = Text(text, "dim", no_wrap=True, overflow="ellipsis")
                footer.show(getattr(record, "speaker", "wait"), row if text else None)
                return
            if not text or time.monotonic() < self._next_progress:
                return
            self._next_progress = time.monotonic() + SECONDS_BETWEEN_LINES
        # Looked up each time: the footer swaps the streams, to keep lines above itself.
        stream = sys.stdout if record.levelno == logging.INFO else sys.stderr
        with suppress(OSError):  # a closed pipe must not end the run
            print(text, file=stream, flush=True)


class _File(logging.FileHandler):
    """A full disk loses log lines in silence. The ledger's error is the one to show."""

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def screen() -> logging.Handler:
    return _Screen(PROGRESS)


def log_to_screen() -> None:
    _PACKAGE.handlers = [screen()]


def keep_off_screen(logger: str, below: int = logging.CRITICAL) -> None:
    """The records under that level, of a logger and those within it."""
    for handler in _PACKAGE.handlers:
        if isinstance(handler, _Screen):
            handler.addFilter(lambda r: r.levelno >= below or not r.name.startswith(logger))


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    _PACKAGE.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        handler.close()


def log_file(folder: Path, role: str) -> logging.Handler:
    try:
        (folder / "logs").mkdir(0o700, parents=True, exist_ok=True)
        handler = _File(folder / "logs" / f"{role}.log", encoding="utf-8")
    except OSError as error:
        raise InputError(f"--output-dir: cannot write {error.filename}: {error.strerror}") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.addFilter(lambda record: record.levelno != PROGRESS)
    return handler
