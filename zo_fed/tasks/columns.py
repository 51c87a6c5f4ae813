"""Pick a task's columns from records, however a file spells their names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zo_fed.errors import InputError

# Where it stands, such as "train.tsv line 12", and its values by column.
Row = tuple[str, Any]
# The key under which a picked row has the record that it came from.
WHOLE = "{whole}"


@dataclass(frozen=True)
class Table:
    """What to read. The first layout whose columns are all there is taken."""

    # Each wanted column, with the names that it may have in a file, in order of preference.
    layouts: Sequence[Mapping[str, Sequence[str]]]
    # From one record of a nested file to its rows.
    unnest: Callable[[dict[str, Any]], Iterable[dict[str, Any]]] = lambda record: [record]
    # Whether the spaces at the start of a cell are part of its text.
    verbatim: bool = False
    # The columns of a file that has no header.
    header: Sequence[str] = ()
    # Whether a `ClassLabel` of the `datasets` library is read as its name, and not as its number.
    class_names: bool = False
    advice: str = ""  # for a file that lacks the columns
    keeps_empty: bool = False  # rows without any value

    def locate(self, header: Sequence[Any], where: str) -> dict[str, int] | None:
        header = [_plain(name) for name in header]
        for columns in self.layouts:
            found = {
                column: next((name for name in map(_plain, names) if name in header), None)
                for column, names in columns.items()
            }
            if None not in found.values():
                if twice := [name for name in found.values() if header.count(name) > 1]:
                    raise InputError(f'{where}: two columns are named "{twice[0]}"')
                return {column: header.index(name) for column, name in found.items()}
        return None

    def __str__(self) -> str:
        listed = (" and ".join("/".join(names) for names in each.values()) for each in self.layouts)
        return "the columns " + ", or ".join(listed)


def pick(records: Iterable[Row], table: Table) -> Iterator[Row]:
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
            if values.count(None) + values.count("") == len(values) and not table.keeps_empty:
                continue
            at = f"{where} example {number}" if len(flat) > 1 else where
            if list(record) != header:
                header, indices = list(record), table.locate(list(record), at)
            if indices is None:
                raise InputError(f"{at}: expected {table}; found {header}{table.advice}")
            yield at, {WHOLE: record} | {column: values[n] for column, n in indices.items()}


def _plain(name: object) -> str:
    return " ".join(str(name).lower().split())
