"""Where the package's log records go: the screen, and a file for each role."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zo_fed.errors import InputError

_PACKAGE = logging.getLogger("zo_fed")
_PACKAGE.setLevel(logging.DEBUG)  # each handler has its own level


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps the streams, to keep lines above itself.
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        with suppress(OSError):  # a closed pipe must not end the run
            print(self.format(record), file=stream, flush=True)


class _File(logging.FileHandler):
    """A full disk loses log lines in silence. The ledger's error is the one to show."""

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def screen() -> logging.Handler:
    return _Screen(logging.INFO)


def log_to_screen() -> None:
    _PACKAGE.handlers = [screen()]


def keep_off_screen(logger: str) -> None:
    for handler in _PACKAGE.handlers:
        if isinstance(handler, _Screen):
            handler.addFilter(lambda record: record.name != logger)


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
    return handler
