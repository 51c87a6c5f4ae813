"""Where a task's rows come from: the user's folder if there is one, else the task's own source."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from zo_fed.errors import InputError, RunError, first_line
from zo_fed.tasks.columns import Row, Table, pick
from zo_fed.tasks.files import arrow_records, read_records
from zo_fed.tasks.folders import STEMS, files_of, split_files


@dataclass(frozen=True)
class Hub:
    name: str
    subset: str | None = None
    # Its own names for those of these splits that it has with labels.
    validation: str | None = "validation"
    test: str | None = None
    revision: str | None = None
    # Whether those names are yet to be looked up, as for a data set that a user names.
    unknown: bool = False


def splits_of(source: Hub | Path | None) -> list[str]:
    if isinstance(source, Hub):
        return list(_own_names(source))
    return list(split_files(source)) if source else ["train", "validation"]


def rows_of(source: Hub | Path | None, split: str, table: Table) -> Iterator[Row]:
    """Of "train", "validation" or "test". There is at least one."""
    if source is None:
        raise InputError("--dataset=custom needs --data-dir, for each client and the evaluator")
    if isinstance(source, Path):
        name = str((files := files_of(source, split))[0])
        records: Iterator[Row] = chain.from_iterable(read_records(file, table) for file in files)
    elif own_name := _own_names(source).get(split):
        name, batches = f"{source.name} {split}", _download(source, own_name).data.to_batches(1024)
        records = arrow_records(name, batches, table)
    else:
        raise InputError(
            f"{source.name} has no {split} split; see --data-dir and --eval-iterations"
        )
    if (first := next(rows := pick(records, table), None)) is None:
        raise InputError(f"{name} has no examples")
    return chain([first], rows)


def _own_names(hub: Hub) -> dict[str, str]:
    if hub.unknown:
        has = _download(hub, None)
        return {split: stem for split in STEMS for stem in STEMS[split][::-1] if stem in has}
    names = {"train": "train", "validation": hub.validation, "test": hub.test}
    return {split: own for split, own in names.items() if own}


def _download(hub: Hub, split: str | None) -> Any:
    import datasets
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    revision = {"revision": hub.revision} if hub.revision else {}
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()  # the caller shows the wait
    try:
        validate_repo_id(hub.name)
        return datasets.load_dataset(hub.name, hub.subset, split=split, **revision)
    except Exception as error:  # the Hub, HTTP and Arrow each raise types of their own
        failure = f"cannot load {hub.name} from the Hub ({first_line(error)})"
        if _is_wrong_name(error):
            raise InputError(f"{failure}; check its name, or pass --data-dir") from None
        raise RunError(f"{failure}; try again later, or pass --data-dir") from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()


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
