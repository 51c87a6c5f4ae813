"""A text task's rows: checked once, then kept on disk, so that memory holds 16 bytes of each."""

import marshal
import os
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from zo_fed.config.templates import columns_of, spelling
from zo_fed.errors import InputError, RunError
from zo_fed.tasks.files import Table, parse_json
from zo_fed.tasks.sources import rows_of
from zo_fed.tasks.task import TextTask

# Columns' keys that no template can name.
_TARGET, _SPLIT, _MESSAGES = "{target}", "{split}", "{messages}"
# Of a chat, an example holds the system's message and this many before the assistant's.
_MOST_MESSAGES = 63

Message = tuple[str, str]  # role, content


class TextRow(NamedTuple):
    where: str
    # The texts by column, or a chat's messages so far.
    texts: dict[str, str] | list[Message]
    # A label's number, or each right answer.
    target: int | tuple[str, ...]


class Rows:
    def __init__(
        self, task: TextTask, split: str, folder: Path | None, split_by: str | None
    ) -> None:
        self.labels, self.groups, self.digest = array("i"), array("i"), 0
        self._ends = array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        groups: dict[str, int] = {}
        read, table = _reader(task), _table(task, split_by)
        try:
            for where, values in rows_of(folder or task.source, split, table):
                group = spelling(str(values.pop(_SPLIT))) if split_by else ""
                for texts, target in read(where, values):
                    self._add(where, texts, target)
                    self.groups.append(groups.setdefault(group, len(groups)))
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}") from None

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> TextRow:
        start, end = self._ends[index], self._ends[index + 1]
        where, _, content = os.pread(self._file.fileno(), end - start, start).partition(b"\0")
        return TextRow(os.fsdecode(where), *marshal.loads(content))

    def size(self, index: int) -> int:
        """At least the bytes of a row's texts."""
        return self._ends[index + 1] - self._ends[index]

    def _add(self, where: str, texts: object, target: object) -> None:
        content: bytes = marshal.dumps((texts, target), 2)  # type: ignore[arg-type]
        self.digest = zlib.crc32(content, self.digest)  # version 2 is the same for equal values
        self._ends.append(self._ends[-1] + self._file.write(os.fsencode(where) + b"\0" + content))
        if isinstance(target, int):
            self.labels.append(target)


def label_reader(task: TextTask) -> Callable[[str, object], int]:
    """From a label as it is written to its number. It never depends on which labels a file has."""
    spellings = [
        task.answers.values(),
        map(str, range(len(task.answers) * task.numbered)),
        task.answers,
    ]
    known = {spelling(text): n for texts in spellings for n, text in enumerate(texts)}
    find = lru_cache(1024)(lambda text: known.get(spelling(text)))

    def number(where: str, written: object) -> int:
        if (found := find(str(written))) is not None:
            return found
        listed = ", ".join([*map(str, range(len(task.answers) * task.numbered)), *task.answers])
        unlabelled = written is None or spelling(str(written)) in ("", "-1.0")
        raise InputError(
            f'{where}: label "{"" if written is None else written}" is not one of {listed}'
            + "; an unlabelled split can be neither trained on nor scored" * unlabelled
        )

    return number


def _table(task: TextTask, split_by: str | None) -> Table:
    templates = (task.prompt, *task.answers.values())
    names = {column: column for template in templates for column in columns_of(template)}
    layouts = [names | {_TARGET: task.target.strip().lower()}]
    if task.prompt == "{prompt}" and not task.answers:
        layouts.append({_MESSAGES: "messages"})
    extra = {_SPLIT: split_by.strip()} if split_by else {}
    return Table(
        [
            {key: [name, *task.aliases.get(name, ())] for key, name in (layout | extra).items()}
            for layout in layouts
        ],
        task.unnest,
    )


def _reader(task: TextTask) -> Callable[[str, dict[str, Any]], list[tuple[object, object]]]:
    """From a file's row to its examples' texts and targets."""
    number = label_reader(task)
    verbatim = task.prompt == "{prompt}"  # there, the spaces at the ends are the user's own

    def read(where: str, values: dict[str, Any]) -> list[tuple[object, object]]:
        if _MESSAGES in values:
            return _turns(where, values[_MESSAGES])
        written = values.pop(_TARGET)
        texts = {name: _text(where, name, value, verbatim) for name, value in values.items()}
        if not "".join(texts.values()).strip():
            raise InputError(f"{where}: the {next(iter(texts))} is empty")
        try:
            texts |= task.reword(texts)
        except KeyError as error:
            raise InputError(f"{where}: this task does not know {error}") from None
        if task.answers:
            return [(texts, number(where, written))]
        return [(texts, _references(where, task.target, written, verbatim))]

    return read


def _text(where: str, name: str, value: object, verbatim: bool = False) -> str:
    if isinstance(value, str | int | float):
        text = str(value)
        with suppress(UnicodeEncodeError):
            text.encode()  # JSON can spell half of a surrogate pair
            text = text.replace("\r\n", "\n")
            return text if verbatim else text.strip()
    raise InputError(f"{where}: the {name} is empty or is not text")


def _references(where: str, name: str, value: Any, verbatim: bool) -> tuple[str, ...]:
    """One answer or several: as the Hub has SQuAD's and DROP's, or as SQuAD's own file does."""
    if isinstance(value, dict):
        value = value.get("text", value.get("spans"))
    listed = value if isinstance(value, list) else [value]
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    references = tuple(_text(where, name, text, verbatim) for text in texts)
    if not references or not references[0].strip():
        raise InputError(f"{where}: the {name} is empty, so there is nothing to learn or score")
    return references


def _turns(where: str, chat: Any) -> list[tuple[object, object]]:
    """Each of the assistant's messages is an example."""
    if isinstance(chat, str):
        chat = parse_json(chat, f"{where}: its messages'")
    if not isinstance(chat, list) or not all(isinstance(message, dict) for message in chat):
        raise InputError(f"{where}: the messages are not a list of objects with role and content")
    messages = [
        (
            _text(where, "role", each.get("role")).lower(),
            _text(where, "content", each.get("content")),
        )
        for each in chat
    ]
    system = [message for message in messages[:1] if message[0] == "system"]
    turns: list[tuple[object, object]] = [
        (system + messages[max(len(system), at - _MOST_MESSAGES) : at], (content,))
        for at, (role, content) in enumerate(messages)
        if role == "assistant" and at and content
    ]
    if not turns:
        raise InputError(f'{where}: no message of the role "assistant" answers another')
    return turns
