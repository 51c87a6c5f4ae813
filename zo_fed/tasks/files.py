"""Read named columns from a table, as people save one: TSV, CSV, JSON, JSON Lines or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zo_fed.errors import InputError, first_line

# Each wanted column, with the names that it may have in a file, in order of preference.
Columns = Mapping[str, Sequence[str]]

STEMS = {"train": ("train",), "validation": ("validation", "val", "dev")}
# A title and notes may stand above the header, within this many lines.
_HEADER_WITHIN = 20
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"\t]|"")*"(?![^\t\r\n])')


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # such as "train.tsv line 12"
    values: list[Any]  # in the order of the wanted columns


def find_split(folder: Path, split: str) -> Path:
    if not folder.is_dir():
        raise InputError(f"--data-dir: {folder} is not a folder")
    for stem in STEMS[split]:
        names = {stem + suffix for suffix in _READERS}
        found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
        if len(found) > 1:
            raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
        if found:
            return found[0]
    wanted = " or ".join(f"{stem}.*" for stem in STEMS[split])
    raise InputError(f"--data-dir: {folder} has no {wanted} ({', '.join(_READERS)})")


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    try:
        yield from _READERS[path.suffix.lower()](path, columns)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} line {line} is not UTF-8; save the file as UTF-8") from None


def pick(records: Iterable[tuple[str, Any]], columns: Columns) -> Iterator[Row]:
    """The wanted columns of records that are mappings, each given with where it stands."""
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{where}: expected an object with {_listed(columns)}")
        if any(value not in (None, "") for value in record.values()):
            if (places := _locate(list(record), columns, where)) is None:
                raise InputError(f"{where}: expected {_listed(columns)}; found {list(record)}")
            values = list(record.values())
            yield Row(where, [values[place] for place in places])


def _listed(columns: Columns) -> str:
    return "the columns " + " and ".join("/".join(names) for names in columns.values())


def _locate(header: Sequence[str], columns: Columns, where: str) -> list[int] | None:
    """Where each wanted column stands, or None if one is missing."""
    header = [name.strip().lower() for name in header]
    found = [next((name for name in names if name in header), None) for names in columns.values()]
    if None in found:
        return None
    for name in filter(None, found):
        if header.count(name) > 1:
            raise InputError(f'{where}: two columns are named "{name}"')
    return [header.index(name) for name in filter(None, found)]


def _text(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig")


def _cells(
    path: Path, text: str, separator: str, *, strict: bool, above: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, for a text that starts below `above` lines."""
    # GLUE's TSV has bare quotation marks in its sentences, while a spreadsheet quotes every cell
    # that holds one. So a TSV is quoted if all its quotation marks are explained that way.
    bare = separator == "\t" and '"' in text and '"' in _QUOTED_CELL.sub("", text)
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=strict,
    )
    line = above + 1
    try:
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path} line {line}: {error}; check its quotation marks") from None


def _delimited(path: Path, columns: Columns) -> Iterator[Row]:
    lines = io.StringIO(_text(path), newline="").readlines()
    headers = (
        (separator, line, header, places)
        for above, text in enumerate(lines[:_HEADER_WITHIN])
        for separator in "\t,;|"
        for line, header in _cells(path, text, separator, strict=False, above=above)
        if (places := _locate(header, columns, f"{path} line {line}"))
    )
    if not (found := next(headers, None)):
        start = f"it starts with {lines[0].rstrip()[:80]!r}" if lines else "it is empty"
        raise InputError(f"{path} has no header with {_listed(columns)}; {start}")
    separator, header_line, header, places = found
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    body = "".join(lines[header_line:])
    for line, cells in _cells(path, body, separator, strict=True, above=header_line):
        if cells == header or not "".join(cells).strip():
            continue
        if len(cells) <= max(places) or "".join(cells[width:]).strip():
            raise InputError(
                f"{path} line {line} has {len(cells)} cells separated by {separator!r}, "
                f"but the header has {width}"
            )
        yield Row(f"{path} line {line}", [cells[place] for place in places])


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", first_line(error))
        raise InputError(f"{path} line {line} is not valid JSON: {reason}") from None


def _json(path: Path, columns: Columns) -> Iterator[Row]:
    """An array of objects, or an object a line: `datasets` writes either under either suffix."""
    text = _text(path)
    if text.lstrip().startswith("["):
        items = enumerate(_parse_json(text, path), 1)
        return pick(((f"{path} item {number}", item) for number, item in items), columns)
    lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    return pick(((f"{path} line {n}", _parse_json(line, path, n)) for n, line in lines), columns)


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from None
    return pick(((f"{path} row {n}", record) for n, record in enumerate(records, 1)), columns)


_READERS = {
    ".tsv": _delimited,
    ".csv": _delimited,
    ".txt": _delimited,
    ".json": _json,
    ".jsonl": _json,
    ".parquet": _parquet,
}
