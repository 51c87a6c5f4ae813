"""Stream named columns from a table, as people save one: TSV, CSV, JSON, JSON Lines or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from zo_fed.errors import InputError, first_line

# Each wanted column, with the names that it may have in a file, in order of preference.
Columns = Mapping[str, Sequence[str]]
# Where it stands, such as "train.tsv line 12", and its values by column.
Row = tuple[str, dict[str, Any]]

WHOLE = "{whole}"
STEMS = {
    "train": ("train",),
    "validation": ("validation", "val", "dev", "dev_matched"),
    "test": ("test",),
}
SUFFIXES = (".tsv", ".csv", ".txt", ".json", ".jsonl", ".parquet")
# A title and notes may stand above the header, within this many lines.
_HEADER_WITHIN = 20
_LONGEST_CELL = 2**22
_FIRST_ITEM, _NEXT_ITEM = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')


class _WrittenNumber(float):
    """A JSON number whose text is the file's: as a label or an answer, 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=_WrittenNumber)


@dataclass(frozen=True)
class Table:
    """What to read. The first layout whose columns are all there is taken."""

    layouts: Sequence[Columns]
    # From one record of a nested file to its rows.
    unnest: Callable[[dict[str, Any]], Iterable[dict[str, Any]]] = lambda record: [record]
    # Whether the spaces at the start of a cell are part of its text.
    verbatim: bool = False
    # Whether each row also has all of its columns, under `WHOLE`.
    whole: bool = False

    def row(self, indices: Mapping[str, int], header: Sequence[str], cells: Sequence[Any]) -> Any:
        picked = {column: cells[index] for column, index in indices.items()}
        if self.whole:
            named = zip(map(str.strip, header), cells, strict=False)
            picked[WHOLE] = {name.lower(): cell for name, cell in named if name}
        return picked

    def locate(self, header: Sequence[str], where: str) -> dict[str, int] | None:
        header = [name.strip().lower() for name in header]
        for columns in self.layouts:
            found = {
                column: next((name for name in map(str.lower, names) if name in header), None)
                for column, names in columns.items()
            }
            if None not in found.values():
                for name in found.values():
                    if header.count(str(name)) > 1:
                        raise InputError(f'{where}: two columns are named "{name}"')
                return {column: header.index(str(name)) for column, name in found.items()}
        return None

    def __str__(self) -> str:
        listed = (" and ".join("/".join(names) for names in each.values()) for each in self.layouts)
        return "the columns " + ", or ".join(listed)


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"--data-dir: {folder} is not a folder") from None
    except OSError as error:
        raise InputError(f"--data-dir: cannot read {folder}: {error.strerror}") from None


def splits_in(folder: Path) -> list[str]:
    paths = [path for path in list_folder(folder) if path.suffix.lower() in SUFFIXES]
    return [split for split in STEMS if any(path.stem.lower() in STEMS[split] for path in paths)]


def find_split(folder: Path, split: str) -> Path:
    paths = list_folder(folder)
    for stem in STEMS[split]:
        names = {stem + suffix for suffix in SUFFIXES}
        found = [path for path in paths if path.name.lower() in names]
        if len(found) > 1:
            raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
        if found:
            return found[0]
    wanted = " or ".join(f"{stem}.*" for stem in STEMS[split][:3])
    advice = "; without one, pass --eval-iterations=0" if split == "validation" else ""
    raise InputError(f"--data-dir: {folder} has no {wanted} ({', '.join(SUFFIXES)}){advice}")


def read_rows(path: Path, table: Table) -> Iterator[Row]:
    try:
        if path.suffix.lower() == ".parquet":
            yield from pick(_parquet(path), table)
        elif path.suffix.lower() in (".json", ".jsonl"):
            yield from pick(_json(path), table)
        else:
            yield from _delimited(path, table)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise InputError(f"{path} line {line} is not UTF-8; save the file as UTF-8") from None


def pick(records: Iterable[tuple[str, Any]], table: Table) -> Iterator[Row]:
    """The wanted columns of records that are mappings, each given with where it stands."""
    header: list[str] = []
    indices = None
    for where, nested in records:
        if not isinstance(nested, dict):
            raise InputError(f"{where}: expected an object with {table}")
        try:
            flat = list(table.unnest(nested))
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{where} is not nested as this task's files are: {error!r}") from None
        for number, record in enumerate(flat, 1):
            values = list(record.values())
            if all(value is None or value == "" for value in values):
                continue
            at = f"{where} example {number}" if len(flat) > 1 else where
            if list(record) != header:
                header, indices = list(record), table.locate(list(record), at)
            if indices is None:
                raise InputError(f"{at}: expected {table}; found {header}")
            yield at, table.row(indices, header, values)


def arrow_records(name: object, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    records = chain.from_iterable(batch.to_pylist() for batch in batches)
    return ((f"{name} row {number}", record) for number, record in enumerate(records, 1))


def _text(path: Path) -> IO[str]:
    return path.open(encoding="utf-8-sig", newline="")


def _has_bare_quotes(path: Path, lines: Iterable[str], above: int, columns: int) -> bool:
    """GLUE's TSV has them in its sentences, while a spreadsheet quotes every cell that holds one.

    So a TSV is quoted if all its quotation marks are explained that way.
    """
    row: list[str] = []  # its lines, while a quotation is open
    marks = size = 0
    ambiguous = ""
    for number, line in enumerate(lines, above + 1):
        if not (row or '"' in line):
            continue
        row.append(line)
        marks, size = marks + line.count('"'), size + len(line)
        if marks % 2 and size <= _LONGEST_CELL:
            continue
        outside = _QUOTED_CELL.sub("", "".join(row))
        if '"' in outside:
            return True
        if all(each.count("\t") == columns - 1 for each in row):  # whole rows, even unquoted
            if outside.count("\t") < columns - 1:  # a quotation would swallow a column
                return True
            if len(row) > 1 and columns > 1 and not any(each.startswith("\t") for each in row[1:]):
                ambiguous = ambiguous or f"lines {number - len(row) + 1} to {number}"
        row, size = [], 0
    if ambiguous and not row:
        raise InputError(
            f"{path} {ambiguous} may be one row with a quoted cell, or several rows with "
            "quotation marks in their text; save the file as CSV or JSON Lines"
        )
    return bool(row)


def _cells(
    path: Path, lines: Iterable[str], separator: str, above: int, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, for lines that start below `above` others."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=separator, **dialect)
    line = above + 1
    try:
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path} line {line}: {error}; check its quotation marks") from None


def _delimited(path: Path, table: Table) -> Iterator[Row]:
    with _text(path) as file:
        top = list(islice(file, _HEADER_WITHIN))
    headers = (
        (separator, line, header, indices)
        for above, text in enumerate(top)
        for separator in "\t,;|"
        for line, header in _cells(path, [text], separator, above, skipinitialspace=True)
        if (indices := table.locate(header, f"{path} line {line}"))
    )
    if not (found := next(headers, None)):
        start = f"line 1 is {top[0].rstrip()[:120]!r}" if top else "it is empty"
        raise InputError(f"{path} has no header with {table}; {start}")
    separator, above, header, indices = found
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    needed, name = max(indices.values()) + 1, str(path)

    with _text(path) as file:
        bare = separator == "\t" and _has_bare_quotes(
            path, islice(file, above, None), above, len(header)
        )
        dialect = {
            "quoting": csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
            # Whoever types "prompt, completion" means no indentation by such a space.
            "skipinitialspace": not table.verbatim or f"{separator} " in top[above - 1],
        }
        file.seek(0)
        body = islice(file, above, None)
        for line, cells in _cells(path, body, separator, above, strict=True, **dialect):
            if cells == header or not "".join(cells).strip():
                continue
            if len(cells) < needed or "".join(cells[width:]).strip():
                raise InputError(
                    f"{path} line {line} has {len(cells)} cells separated by {separator!r}, "
                    f"but the header has {width}"
                )
            yield f"{name} line {line}", table.row(indices, header, cells)


def parse_json(text: str, name: object, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", first_line(error))
        raise InputError(f"{name} line {line} is not valid JSON: {reason}") from None


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """An array of objects, an object a line, or one nested object, under either suffix."""
    name = str(path)
    with _text(path) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if start.startswith("["):
            yield from _json_array(file, name)
        elif start and start.splitlines()[0].strip() == "{":
            yield name, parse_json(file.read(), name)
        else:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"{name} line {number}", parse_json(line.rstrip(), name, number)


def _json_array(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Item by item, so that memory holds little more than one.

    ijson would refuse the NaN that Python writes, and read half of a surrogate pair as "?".
    """
    decode, text, at, number = _DECODER.raw_decode, "", 0, 0
    while True:
        with suppress(ValueError, RecursionError):
            if gap := (_NEXT_ITEM if number else _FIRST_ITEM).match(text, at):
                item, at = decode(text, gap.end())
                number += 1
                yield f"{name} item {number}", item
                continue
        if not (more := file.read(max(2**16, len(text) - at))):
            break
        text, at = text[at:] + more, 0
    if text[at:].strip() != "]":
        file.seek(0)
        parse_json(file.read(), name)  # which knows the line


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from arrow_records(path, file.iter_batches(1024))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from None
