"""Read a file's records. Libraries parse the formats; this finds the header and the dialect."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from zo_fed.errors import InputError, first_line, require
from zo_fed.tasks.columns import Row, Table

# A title and notes may stand above the header, within this many lines.
_HEADER_WITHIN = 20
_LONGEST_CELL = 2**22
# Among further code pages, a few accented letters would often pick a wrong one.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')


class _WrittenNumber(float):
    """A JSON number whose text is the file's: as a label or an answer, 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=_WrittenNumber)


def read_records(path: Path, table: Table) -> Iterator[Row]:
    readers = {".parquet": _parquet, ".xlsx": _workbook, ".json": _json, ".jsonl": _json}
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        yield from readers.get(suffix, _delimited)(path, table)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None


def arrow_records(name: object, batches: Iterable[Any], table: Table) -> Iterator[Row]:
    def records(batch: Any) -> Iterator[dict[str, Any]]:
        about = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {}) if table.class_names else {}
        names = {c: dict(enumerate(f["names"])) for c, f in features.items() if "names" in f}
        return (row | {c: names[c].get(row[c]) for c in names} for row in batch.to_pylist())

    every = chain.from_iterable(map(records, batches))
    return ((f"{name} row {number}", record) for number, record in enumerate(every, 1))


def parse_json(text: str, name: object, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", first_line(error))
        raise InputError(f"{name} line {line} is not valid JSON: {reason}") from None


def _open(path: Path, mode: str = "rb", **text: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **text)  # type: ignore[no-any-return]


def _text(path: Path) -> IO[str]:
    import chardet

    with _open(path) as file:
        telling = b"".join(islice((line for line in file if not line.isascii()), 100))
    found = chardet.detect(telling, max_bytes=len(telling) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] == "Windows-1252" and re.search(rb"[\xc0-\xff]{5}", telling):
        raise UnicodeError  # no Western word has five accented letters in a row
    return _open(path, "rt", encoding=found["encoding"] or "utf-8-sig", newline="")


def _parquet(path: Path, table: Table) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with _open(path) as source, pyarrow.parquet.ParquetFile(source) as file:
            yield from arrow_records(path, file.iter_batches(1024), table)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from None


def _json(path: Path, table: Table) -> Iterator[Row]:
    """Not by Arrow, which wants one type in a column, and turns some texts into dates."""
    with _text(path) as file:
        lines = ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
        top = list(islice(lines, 2))
        if not top or (len(top) == 2 and top[0][1][0] + top[0][1][-1] == "{}"):
            yield from ((f"{path} line {n}", parse_json(s, path, n)) for n, s in chain(top, lines))
            return
        file.seek(0)
        whole = parse_json(file.read(), path)
    columns = list(whole.values()) if isinstance(whole, dict) else []
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        whole = [{name: whole[name][index] for name in whole} for index in columns[0]]  # by pandas
    if isinstance(whole, list):
        yield from ((f"{path} item {number}", item) for number, item in enumerate(whole, 1))
    else:
        yield f"{path} line {top[0][0]}", whole


def _workbook(path: Path, table: Table) -> Iterator[Row]:
    """Its first sheet, with the values that Excel last computed."""
    openpyxl = require("openpyxl", "excel", f"Reading {path.name}")
    try:
        with _open(path) as file:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # which some programs write wrongly
            rows = [["" if v is None else str(v) for v in row] for row in sheet.values]
    except Exception as error:  # ZIP, XML and openpyxl each raise types of their own
        raise InputError(f"{path} is not an Excel workbook: {first_line(error)}") from None
    tops = [(None, n, n + 1, cells) for n, cells in enumerate(rows[:_HEADER_WITHIN])]
    _, above, header = _find_header(path, table, tops)
    padded = (cells + [""] * (len(header) - len(cells)) for cells in rows[above:])
    return _under(header, enumerate(padded, above + 1), f"{path} row", table)


def _delimited(path: Path, table: Table) -> Iterator[Row]:
    """Not by Arrow, which knows no line numbers, and lets an open quotation swallow rows."""
    csv.field_size_limit(_LONGEST_CELL)
    line = 1
    try:
        with _text(path) as file:
            top, tops = list(islice(file, _HEADER_WITHIN)), []
            for first, separator in ((n, each) for n in range(len(top)) for each in "\t,;|"):
                reader = csv.reader(top[first:], delimiter=separator, skipinitialspace=True)
                cells = next(reader)
                tops.append((separator, first, first + reader.line_num, cells))
            separator, above, header = _find_header(path, table, tops)
            file.seek(0)
            body = islice(file, above, None)
            bare = separator == "\t" and _has_bare_quotes(path, body, above, len(header))
            # Whoever types "prompt, completion" means no indentation by such a space.
            spaced = not table.verbatim or (above > 0 and f"{separator} " in top[above - 1])
            file.seek(0)
            dialect: Any = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
            quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
            reader = csv.reader(islice(file, above, None), quoting=quoting, **dialect)

            line = above + 1

            def numbered() -> Iterator[tuple[int, list[str]]]:
                nonlocal line
                for cells in reader:
                    yield line, cells
                    line = above + reader.line_num + 1

            yield from _under(header, numbered(), f"{path} line", table)
    except csv.Error as error:
        raise InputError(f"{path} line {line}: {error}; check its quotation marks") from None


def _find_header(
    path: Path, table: Table, tops: Sequence[tuple[Any, int, int, list[str]]]
) -> tuple[Any, int, Sequence[str]]:
    """The separator, the lines above the body, and the columns' names.

    Each of `tops` is one way to read a top row: a separator, its first line, its end, its cells.
    """
    for separator, start, end, cells in tops:
        if table.locate(cells, f"{path} line {start + 1}"):
            return separator, end, cells
    for separator, start, _, cells in tops:
        if table.header and len(cells) == len(table.header) and any(cells):
            return separator, start, table.header
    first = f"its first row is {' '.join(tops[0][3])[:120]!r}" if tops else "it is empty"
    advice = table.advice or ". If it has no header, name its columns with --column-names"
    raise InputError(f"{path} has no header with {table}; {first}{advice}")


def _under(
    header: Sequence[str], rows: Iterable[tuple[int, list[str]]], unit: str, table: Table
) -> Iterator[Row]:
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    needed = max((table.locate(header, unit) or {"": 0}).values()) + 1
    names = [f"{name}.{n}" if name in header[:n] else name for n, name in enumerate(header[:width])]
    for number, cells in rows:
        if cells != header and "".join(cells).strip():
            if len(cells) < needed or "".join(cells[width:]).strip():
                raise InputError(f"{unit} {number} has {len(cells)} cells, and not {width}")
            yield f"{unit} {number}", dict(zip(names, cells, strict=False))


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
