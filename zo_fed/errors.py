"""Failures that a user can act on. The command line prints them without a traceback."""


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class InputError(RunError):
    """An option, a file or a model is wrong."""

    exit_status = 2


class Diverged(RunError):
    """The loss has run away, and would again with the same options."""


class StorageError(RunError):
    """The run folder cannot be written for now. The run can resume."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(
            f"cannot use {path}: {cause}. The rounds stored so far are safe; mend that, and resume "
            "with the same --output-dir"
        )


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
