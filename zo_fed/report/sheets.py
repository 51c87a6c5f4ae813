"""Write records as a table. A text that a spreadsheet would run as a formula stays text."""

import csv
import json
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zo_fed.errors import InputError, first_line, require

Record = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# What a sheet of Excel holds.
_MOST_ROWS, _LONGEST_CELL = 2**20 - 1, 32_767


def check_target(file: Path) -> None:
    """Before the work whose result it is to hold."""
    if file.suffix.lower() not in _WRITERS:
        raise InputError(f"--out: {file} should end in one of {', '.join(_WRITERS)}")
    if file.exists():
        raise InputError(f"--out: {file} already exists; choose a new file, or delete it")
    if not file.parent.is_dir():
        raise InputError(f"--out: there is no folder {file.parent}")
    if file.suffix.lower() == ".xlsx":
        require("openpyxl", "excel", f"Writing {file.name}")


def write_table(file: Path, records: Iterable[Record]) -> None:
    """Whole or not at all. Records wait on disk, since a later one may have a further column."""
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".partial-") as partial:
        columns: dict[str, None] = {}
        with Path(partial, "records").open("w+b") as kept:
            for record in records:
                columns |= dict.fromkeys(record)
                pickle.dump(record, kept)

            def again(end: int = kept.tell()) -> Iterator[Record]:
                kept.seek(0)
                while kept.tell() < end:
                    yield pickle.load(kept)

            draft = Path(partial, f"draft{file.suffix.lower()}")
            _WRITERS[draft.suffix](draft, list(columns), again())
        draft.replace(file)


def as_cell(value: object) -> str:
    """For a CSV file. Spreadsheets take a leading apostrophe to mean text."""
    text = _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _delimited(file: Path, columns: Sequence[str], records: Iterable[Record]) -> None:
    # Without the byte order mark, Excel would not read UTF-8.
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        # Quoted, so that a spreadsheet which splits at another separator still sees whole cells.
        dialect = "excel-tab" if file.suffix == ".tsv" else "excel"
        writer = csv.writer(stream, dialect, quoting=csv.QUOTE_ALL)
        writer.writerow(map(as_cell, columns))
        writer.writerows([as_cell(record.get(name)) for name in columns] for record in records)


def _json(file: Path, columns: Sequence[str], records: Iterable[Record]) -> None:
    start, between, end = ("[\n", ",\n", "\n]\n") if file.suffix == ".json" else ("", "\n", "\n")
    with file.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.write(start)
        for number, record in enumerate(records):
            stream.write((between if number else "") + _as_text(record))
        stream.write(end)


def _parquet(file: Path, columns: Sequence[str], records: Iterable[Record]) -> None:
    import pyarrow.parquet

    rows = list(records)
    try:
        table = pyarrow.table({name: [row.get(name) for row in rows] for name in columns})
        pyarrow.parquet.write_table(table, file)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"--out: Parquet cannot hold these rows ({first_line(error)}); try .jsonl"
        ) from None


def _workbook(file: Path, columns: Sequence[str], records: Iterable[Record]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    sheet = (book := Workbook(write_only=True)).create_sheet()

    def cell(value: object) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
            return value
        if len(text := _as_text(value)) > _LONGEST_CELL or ILLEGAL_CHARACTERS_RE.search(text):
            raise InputError(f"--out: Excel cannot hold the text {text[:40]!r}; try .csv")
        (own := WriteOnlyCell(sheet, text)).data_type = "s"
        return own

    sheet.append(list(map(cell, columns)))
    for number, record in enumerate(records):
        if number == _MOST_ROWS:
            raise InputError(f"--out: Excel holds only {_MOST_ROWS:,} rows; try .csv")
        sheet.append([cell(record.get(name)) for name in columns])
    book.save(file)


_WRITERS: dict[str, Callable[[Path, Sequence[str], Iterable[Record]], None]] = {
    **dict.fromkeys((".csv", ".tsv"), _delimited),
    **dict.fromkeys((".jsonl", ".json"), _json),
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
