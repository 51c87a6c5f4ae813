"""Which columns a text task reads, and the examples that it makes of a row."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from zo_fed.errors import InputError
from zo_fed.tasks.cells import NO_REFERENCE, EmptyRow, references_of, text_of
from zo_fed.tasks.columns import Table
from zo_fed.tasks.messages import Content, messages_of, turns_of
from zo_fed.tasks.sources import Hub, rows_of
from zo_fed.tasks.task import TextTask
from zo_fed.tasks.templates import LONGEST_LABEL_BYTES, MOST_LABELS, columns_of, spelling

# Columns' keys that no template can name.
SPLIT_BY, _TARGET, _MESSAGES, _TOOLS = "{split}", "{target}", "{messages}", "{tools}"
_IF_LABELLED = ". To classify labelled rows, give --answers=auto, and perhaps --label-column"


def table_of(task: TextTask, split_by: str | None = None, *, labelled: bool = True) -> Table:
    templates = (task.prompt, *task.answers.values())
    names = {column: column for template in templates for column in columns_of(template)}
    names = {column: column for column in (*names, *task.grouped_by) if column not in task.marks}
    layouts = [names | {_TARGET: task.target.strip().lower()}]
    if not labelled or (task.whole_rows and not task.answers):
        layouts = [names]
    if task.prompt == "{prompt}" and not task.answers:
        chats = [{_MESSAGES: "messages", _TOOLS: "tools"}, {_MESSAGES: "messages"}]
        layouts = [*layouts, *chats] if labelled else [*chats, *layouts]
    extra = {SPLIT_BY: split_by.strip()} if split_by else {}
    aliases = {"messages": ["conversations"], **task.aliases}
    return Table(
        [
            {key: [name, *aliases.get(name, ())] for key, name in (layout | extra).items()}
            for layout in layouts
        ],
        task.unnest,
        _is_verbatim(task),
        task.header,
        task.class_names,
        _IF_LABELLED if labelled and not task.answers and task.target == "completion" else "",
    )


def example_reader(task: TextTask) -> Callable[[str, dict[str, Any]], list[Content]]:
    """From a row to its examples. Without a target column, they have a placeholder."""
    number, verbatim = label_reader(task), _is_verbatim(task)

    def read(where: str, values: dict[str, Any]) -> list[Content]:
        if _MESSAGES in values:
            messages = messages_of(where, values[_MESSAGES])
            return turns_of(where, messages, values.get(_TOOLS), open_ended=task.whole_rows)
        has_target, written = _TARGET in values, values.pop(_TARGET, NO_REFERENCE)
        if task.prompt == "{prompt}" and not task.answers and isinstance(values["prompt"], list):
            asked = messages_of(where, values["prompt"])
            if not isinstance(written, list):
                written = [{"role": "assistant", "content": written}]
            chat = [*asked, *messages_of(where, written)]
            return turns_of(where, chat, None, open_ended=False, first=len(asked))
        texts = {name: text_of(where, name, value, verbatim) for name, value in values.items()}
        if not "".join(texts.values()).strip():
            raise EmptyRow(f"{where}: the {next(iter(texts))} is empty")
        try:
            texts |= task.reword(texts)
        except KeyError as error:
            raise InputError(f"{where}: this task does not know {error}") from None
        if task.answers:
            return [(texts, number(where, written) if has_target else 0, ())]
        return [(texts, references_of(where, task.target, written, verbatim), ())]

    return read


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


def labels_in_split(task: TextTask, source: Hub | Path | None, split: str) -> Iterator[str]:
    """Each as it is written, once. Rows without one are refused when the split is read."""
    seen, spellings = {""}, set()
    for where, values in rows_of(source, split, table_of(task)):
        if (label := text_of(where, task.target, values[_TARGET])) not in seen:
            seen.add(label)
            spellings.add(spelling(label))
            if len(spellings) > MOST_LABELS or len(label.encode()) > LONGEST_LABEL_BYTES:
                raise InputError(
                    f"{where}: --answers=auto takes up to {MOST_LABELS} labels of up to "
                    f'{LONGEST_LABEL_BYTES} bytes. Is "{task.target}" the right --label-column?'
                )
            yield label


def _is_verbatim(task: TextTask) -> bool:
    """In users' own prompts and completions, the white space at the ends is meant."""
    return task.prompt == "{prompt}" or not (task.answers or task.one_line)
