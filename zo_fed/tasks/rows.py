"""A text task's rows: checked once, then kept on disk, so that memory holds 16 bytes of each."""

import hashlib
import json
import logging
import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zo_fed.errors import InputError, RunError
from zo_fed.tasks.cells import EmptyRow
from zo_fed.tasks.columns import WHOLE
from zo_fed.tasks.examples import SPLIT_BY, example_reader, table_of
from zo_fed.tasks.messages import Message
from zo_fed.tasks.sources import Hub, rows_of
from zo_fed.tasks.task import TextTask

log = logging.getLogger(__name__)

# More empty rows than this, if they are also over a tenth of all, point to a wrong column.
_FEW = 10


class TextRow(NamedTuple):
    where: str
    # The texts by column, or a chat's messages up to and with the answer.
    texts: dict[str, str] | list[Message]
    # A label's number, or each right answer.
    target: int | tuple[str, ...]
    tools: Sequence[Any] = ()
    whole: str = ""  # all its columns as JSON, if the task keeps them


class Rows:
    def __init__(
        self, task: TextTask, split: str, folder: Path | None, split_by: str | None
    ) -> None:
        self.labels, self.groups = array("i"), array("i")
        # What chats hold beyond roles and contents, each with the first row that has it.
        self.chat_fields: dict[str, str] = {}
        self._groups: dict[str, int] = {}
        self._ends, self._hash = array("q", [0]), hashlib.sha256()
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._read(task, split, folder or task.source, split_by)
            self._file.flush()
        except OSError as error:  # the readers report their own
            raise RunError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; make room there, or "
                "set TMPDIR"
            ) from None
        self.group_names = list(self._groups)
        self.digest = self._hash.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> TextRow:
        start, end = self._ends[index], self._ends[index + 1]
        where, _, content = os.pread(self._file.fileno(), end - start, start).partition(b"\0")
        return TextRow(os.fsdecode(where), *marshal.loads(content))

    def size(self, index: int) -> int:
        """At least the bytes of a row's texts."""
        return self._ends[index + 1] - self._ends[index]

    def _read(
        self, task: TextTask, split: str, source: Hub | Path | None, split_by: str | None
    ) -> None:
        read, skipped, first_skipped = example_reader(task), 0, ""
        for where, values in rows_of(source, split, table_of(task, split_by)):
            written, record = values.pop(SPLIT_BY, None), values.pop(WHOLE)
            rest = (_as_json(record),) if task.whole_rows else ()
            group = "" if written is None else str(written).strip().lower()
            try:
                contents = read(where, values)
            except EmptyRow as error:
                skipped, first_skipped = skipped + 1, first_skipped or str(error)
                continue
            for content in contents:
                self._add(where, (*content, *rest), group)
                self.groups.append(self._groups.setdefault(group, len(self._groups)))
        if not self.groups:
            raise InputError(f"{first_skipped}, and no other row can be used either")
        if skipped > max(_FEW, (skipped + len(self)) / 10) and not isinstance(source, Hub):
            raise InputError(
                f"{first_skipped}, as are {skipped - 1:,} more rows. Check that the columns are "
                "the right ones, or remove those rows"
            )
        if skipped:
            log.warning("Skipped empty rows: %d. The first is %s", skipped, first_skipped)

    def _add(self, where: str, content: tuple[Any, ...], group: str) -> None:
        texts, target, tools, *_ = content
        # Version 2 is the same for equal values, in every release of Python 3.
        stored = marshal.dumps(content, 2)
        self._hash.update(stored + marshal.dumps(group, 2))
        self._ends.append(self._ends[-1] + self._file.write(os.fsencode(where) + b"\0" + stored))
        if isinstance(target, int):
            self.labels.append(target)
        if isinstance(texts, list):
            fields = [field for message in texts for field, value in message.items() if value]
            for field in [*fields, "tools"] if tools else fields:
                if field not in ("role", "content"):
                    self.chat_fields.setdefault(field, where)


def _as_json(record: dict[str, Any]) -> str:
    named = {name.strip().lower(): value for name, value in record.items() if name.strip()}
    return json.dumps(named, default=str, sort_keys=True)
