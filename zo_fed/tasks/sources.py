"""Where a task's rows come from: the user's folder if there is one, else the task's own source."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from zo_fed.errors import InputError, RunError, first_line
from zo_fed.tasks.files import Row, Table, arrow_records, find_split, pick, read_rows, splits_in


@dataclass(frozen=True)
class Hub:
    name: str
    subset: str | None = None
    # Its own names for those of these splits that it has with labels.
    validation: str | None = "validation"
    test: str | None = None
    revision: str | None = None


def splits_of(source: Hub | Path | None) -> list[str]:
    if isinstance(source, Hub):
        return ["train", *(split for split in ("validation", "test") if getattr(source, split))]
    return splits_in(source) if source else ["train", "validation"]


def rows_of(source: Hub | Path | None, split: str, table: Table) -> Iterator[Row]:
    """Of "train", "validation" or "test". There is at least one."""
    if source is None:
        raise InputError("--dataset=custom needs --data-dir, for each client and the evaluator")
    if isinstance(source, Path):
        name = str(path := find_split(source, split))
        rows = read_rows(path, table)
    else:
        name = f"{source.name} {split}"
        rows = pick(arrow_records(name, _download(source, split)), table)
    if (first := next(rows, None)) is None:
        raise InputError(f"{name} has no examples")
    yield first
    yield from rows


def _download(hub: Hub, split: str) -> list[object]:
    import datasets
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if not (own_name := getattr(hub, split, split)):
        raise InputError(f"{hub.name} has no {split} split; pass --data-dir or --eval-iterations=0")
    revision = {"revision": hub.revision} if hub.revision else {}
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()  # the caller shows the wait
    try:
        validate_repo_id(hub.name)
        found = datasets.load_dataset(hub.name, hub.subset, split=own_name, **revision)
    except Exception as error:  # the Hub, HTTP and Arrow each raise types of their own
        failure = f"cannot load {hub.name} from the Hub ({first_line(error)})"
        if _is_wrong_name(error):
            raise InputError(f"{failure}; check its name, or pass --data-dir") from None
        raise RunError(f"{failure}; try again later, or pass --data-dir") from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    return list(found.data.table.to_batches(1024))


def _is_wrong_name(error: Exception) -> bool:
    """Of the data set, its subset or its split. Anything else may be an outage.

    `datasets` reports a server's error as a plain FileNotFoundError. It reports any outage as a
    ValueError about its cache if that holds another subset of the same data set.
    """
    from datasets.data_files import EmptyDatasetError
    from datasets.exceptions import FileNotFoundDatasetsError
    from huggingface_hub.errors import HFValidationError

    if type(error) is ValueError:
        return "cache" not in str(error)
    return isinstance(error, FileNotFoundDatasetsError | EmptyDatasetError | HFValidationError)
