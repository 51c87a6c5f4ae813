"""Failures that a user can act on. The command line prints them without a traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class RunError(Exception):
    """The run cannot go on. The message says why, and the rounds stored so far are safe."""

    exit_status = 1


class InputError(RunError):
    """An option, a file or a model is wrong. The message names it, and says what to change."""

    exit_status = 2


class Diverged(RunError):
    """The loss has run away, and would again with the same options."""


class StorageError(RunError):
    """The run folder cannot be written for now. The run can resume."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(
            f"cannot use {path}: {cause}. The rounds stored so far are safe; fix the cause, and "
            "resume with the same --output-dir"
        )


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a library that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}; run: pip install 'zo-fed[{extra}]'"
        ) from None


def printable(text: str) -> str:
    """Another process's words as one short line, which cannot steer a terminal or forge a log."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:500])


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """For a file that the system refuses, wherever that happens."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        kind = InputError if isinstance(error, PermissionError | NotADirectoryError) else RunError
        raise kind(f"cannot use {error.filename or 'a file'}: {error.strerror}") from None
