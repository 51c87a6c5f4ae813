"""A text task's rows: checked once, then kept on disk, so that memory holds 16 bytes of each."""

import hashlib
import json
import logging
import marshal
import math
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from zo_fed.errors import InputError, RunError
from zo_fed.tasks.files import WHOLE, Table, parse_json
from zo_fed.tasks.sources import Hub, rows_of
from zo_fed.tasks.task import TextTask
from zo_fed.tasks.templates import columns_of, spelling

log = logging.getLogger(__name__)

# Columns' keys that no template can name.
_TARGET, _SPLIT, _MESSAGES, _TOOLS = "{target}", "{split}", "{messages}", "{tools}"
# Of a chat, an example holds the system's message and this many before the assistant's.
_MOST_MESSAGES = 63
# Stands where the text to generate would, if a reward is all that is trained on and scored.
_NO_REFERENCE = "-"

Message = dict[str, Any]  # its role, its content, and any other field that it has
# A row's texts, target and tools.
_Content = tuple[Any, Any, Sequence[Any]]


class _EmptyRow(InputError):
    """A user can mend their own file, but not a data set on the Hub."""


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
        read, skipped = _reader(task), []
        for where, values in rows_of(source, split, _table(task, split_by)):
            written, whole = values.pop(_SPLIT, None), values.pop(WHOLE, None)
            rest = (json.dumps(whole, default=str, sort_keys=True),) if whole else ()
            group = "" if written is None else str(written).strip().lower()
            try:
                contents = read(where, values)
            except _EmptyRow as error:
                if not isinstance(source, Hub):
                    raise
                skipped.append(str(error))
                continue
            for content in contents:
                self._add(where, (*content, *rest), group)
                self.groups.append(self._groups.setdefault(group, len(self._groups)))
        if not self.groups:
            raise InputError(f"{skipped[0]}, and no other row can be used either")
        if skipped:
            log.warning("Skipped empty rows: %d. The first is %s", len(skipped), skipped[0])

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


def label_reader(task: TextTask) -> Callable[[str, object], int]:
    """From a label as it is written to its number. It never depends on which labels a file has."""
    numbers = [str(number) for number in range(len(task.answers))] if task.numbered else []
    spellings = [task.answers.values(), numbers, task.answers]
    known = {spelling(text): n for texts in spellings for n, text in enumerate(texts)}
    find = lru_cache(1024)(lambda text: known.get(spelling(text)))

    def number(where: str, written: object) -> int:
        if (found := find(str(written))) is not None:
            return found
        text = "" if written is None else str(written)
        message = f'{where}: label "{text}" is not one of {", ".join([*numbers, *task.answers])}'
        if spelling(text) in ("", "-1"):
            message += "; an unlabelled split can be neither trained on nor scored"
        raise InputError(message)

    return number


def _table(task: TextTask, split_by: str | None) -> Table:
    templates = (task.prompt, *task.answers.values())
    names = {column: column for template in templates for column in columns_of(template)}
    names = {column: column for column in (*names, *task.grouped_by) if column not in task.marks}
    layouts = [names | {_TARGET: task.target.strip().lower()}]
    if task.whole_rows and not task.answers:
        layouts = [names]
    if task.prompt == "{prompt}" and not task.answers:
        layouts += [{_MESSAGES: "messages", _TOOLS: "tools"}, {_MESSAGES: "messages"}]
    extra = {_SPLIT: split_by.strip()} if split_by else {}
    return Table(
        [
            {key: [name, *task.aliases.get(name, ())] for key, name in (layout | extra).items()}
            for layout in layouts
        ],
        task.unnest,
        _is_verbatim(task),
        task.whole_rows,
    )


def _is_verbatim(task: TextTask) -> bool:
    """In users' own prompts and completions, the white space at the ends is meant."""
    return task.prompt == "{prompt}" or not (task.answers or task.one_line)


def _reader(task: TextTask) -> Callable[[str, dict[str, Any]], list[_Content]]:
    """From a file's row to its examples' texts and targets."""
    number, verbatim = label_reader(task), _is_verbatim(task)

    def read(where: str, values: dict[str, Any]) -> list[_Content]:
        if _MESSAGES in values:
            return _turns(where, values[_MESSAGES], values.get(_TOOLS), task.whole_rows)
        written = values.pop(_TARGET, _NO_REFERENCE)
        texts = {name: _text(where, name, value, verbatim) for name, value in values.items()}
        if not "".join(texts.values()).strip():
            raise _EmptyRow(f"{where}: the {next(iter(texts))} is empty")
        try:
            texts |= task.reword(texts)
        except KeyError as error:
            raise InputError(f"{where}: this task does not know {error}") from None
        if task.answers:
            return [(texts, number(where, written), ())]
        return [(texts, _references(where, task.target, written, verbatim), ())]

    return read


def _text(where: str, name: str, value: object, verbatim: bool = False) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise _EmptyRow(f"{where}: the {name} is empty")
    if isinstance(value, str | int | float):
        text = str(value)
        with suppress(UnicodeEncodeError):
            text.encode()  # JSON can spell half of a surrogate pair
            text = text.replace("\r\n", "\n")
            return text if verbatim else text.strip()
    raise InputError(f"{where}: the {name} is not text")


def _references(where: str, name: str, value: Any, verbatim: bool) -> tuple[str, ...]:
    """One answer or several: as the Hub has SQuAD's and DROP's, or as SQuAD's own file does."""
    if isinstance(value, dict):
        value = value.get("text", value.get("spans"))
    listed = value if isinstance(value, list) else [value]
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    references = tuple(_text(where, name, text, verbatim) for text in texts)
    if not references or not references[0].strip():
        raise _EmptyRow(f"{where}: the {name} is empty, so there is nothing to learn or score")
    return references


def _turns(where: str, chat: Any, offered: Any, open_ended: bool) -> list[_Content]:
    """Each of the assistant's messages is an example."""
    messages = [_message(where, each) for each in _objects(where, "messages", chat)]
    if open_ended and messages and messages[-1]["role"] == "user":
        messages.append({"role": "assistant", "content": _NO_REFERENCE})
    tools = _objects(where, "tools", offered) if offered else []
    system = [message for message in messages[:1] if message["role"] == "system"]
    turns: list[_Content] = [
        (
            system + messages[max(len(system), at - _MOST_MESSAGES) : at + 1],
            (own["content"],),
            tools,
        )
        for at, own in enumerate(messages)
        if at and own["role"] == "assistant" and (own["content"].strip() or own.get("tool_calls"))
    ]
    if not turns:
        raise InputError(f'{where}: no message of the role "assistant" answers another')
    return turns


def _objects(where: str, name: str, value: Any) -> list[dict[str, Any]]:
    """A list of them, which a table's cell holds as JSON, with plain values alone."""
    if isinstance(value, str):
        value = parse_json(value, f"{where}: its {name}'")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{where}: the {name} are not a list of objects")
    text = _text(where, f"JSON of its {name}", json.dumps(value, ensure_ascii=False, default=str))
    return list(json.loads(text))


def _message(where: str, written: dict[str, Any]) -> Message:
    # Parquet gives each message every field that any has, as null.
    fields = {name: value for name, value in sorted(written.items()) if value is not None}
    role = _text(where, "role", fields.pop("role", None)).lower()
    content = fields.pop("content", "" if fields.get("tool_calls") else None)
    if not isinstance(content, str):
        content = _text(where, "content", content)
    return {"role": role, "content": content} | fields
