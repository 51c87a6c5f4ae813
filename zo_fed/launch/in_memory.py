"""Give a simulation the data and the model that a notebook holds, as files."""

import filecmp
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow.parquet

from zo_fed.errors import InputError, first_line
from zo_fed.store.folder import RunFolder
from zo_fed.tasks.folders import STEMS

# In the run folder.
BASE_MODEL = "base-model"


@contextmanager
def as_data_dir(data: Any, validation: Any) -> Iterator[Path]:
    """A private, temporary folder. The run folder is passed around, so it gets no copy."""
    with tempfile.TemporaryDirectory(prefix="zo-fed-") as name:
        folder = Path(name)
        if is_by_client(data):
            for id, own in enumerate(data):
                _write_splits(own, folder / f"client-{id}")
        else:
            _write_splits(data, folder)
        if validation is not None:
            _write_splits({"validation": validation}, folder)
        yield folder


def is_by_client(data: Any) -> bool:
    return isinstance(data, list | tuple) and not any(map(_is_record, data))


def as_arrow(rows: Any) -> Any:
    """From a `datasets.Dataset`, a DataFrame, an Arrow table, or a list of dicts."""
    try:
        if hasattr(rows, "features") and hasattr(rows, "with_format"):
            return rows.with_format("arrow")[:].replace_schema_metadata(
                rows.features.arrow_schema.metadata
            )
        if isinstance(rows, Sequence) and not isinstance(rows, str):
            columns = dict.fromkeys(name for row in rows for name in row)
            return pyarrow.table({name: [row.get(name) for row in rows] for name in columns})
        return pyarrow.table(rows)
    except (pyarrow.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"cannot read this {type(rows).__name__} as rows ({first_line(error)}); give a "
            "Dataset, a DataFrame or a list of dicts, with one type in each column"
        ) from None


def records_of(rows: Any) -> list[Any]:
    """Each a dict, or else a plain text."""
    if hasattr(rows, "iloc"):  # of pandas, whose columns may mix types and have its own nulls
        plain = rows.astype(object).where(rows.notna(), None)
        return list(plain.to_dict("records") if plain.ndim > 1 else plain)
    return list(rows) if isinstance(rows, Sequence) else as_arrow(rows).to_pylist()


def with_columns(rows: Any, records: Iterable[dict[str, Any]], names: Sequence[str]) -> Any:
    """The rows in their own form, with these columns of their records added."""
    listed = list(records)
    columns = {name: [record[name] for record in listed] for name in names}
    if hasattr(rows, "assign"):
        return rows.assign(**columns)
    if hasattr(rows, "with_format"):
        return reduce(lambda whole, column: whole.add_column(*column), columns.items(), rows)
    return listed


def use_as_base(folder: RunFolder, model: Any, tokenizer: Any) -> None:
    """The run folder keeps the model, since every later replay starts from it."""
    base = folder.path / BASE_MODEL
    if not folder.ledger.rounds:
        shutil.rmtree(base, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.path, prefix=".partial-") as partial:
        model.save_pretrained(given := Path(partial, "model"))
        tokenizer.save_pretrained(given)
        if not base.exists():
            given.rename(base)
        elif filecmp.cmpfiles(base, given, [f.name for f in given.iterdir()], False)[1:] != (
            [],
            [],
        ):
            raise InputError(f"{folder.path} holds a run of another model; choose a new output_dir")
    folder.change(large_model=str(base))


def _is_record(item: Any) -> bool:
    return isinstance(item, Mapping) and "train" not in item


def _write_splits(data: Any, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    stems = {stem for each in STEMS.values() for stem in each}
    splits = data if isinstance(data, Mapping) and stems & data.keys() else {"train": data}
    for stem in stems & splits.keys():
        pyarrow.parquet.write_table(as_arrow(splits[stem]), folder / f"{stem}.parquet")
