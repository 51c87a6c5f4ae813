"""From a chat, in any of the usual layouts, to an example for each of the assistant's turns."""

import json
from collections.abc import Sequence
from typing import Any

from zo_fed.errors import InputError
from zo_fed.tasks.cells import NO_REFERENCE, text_of
from zo_fed.tasks.files import parse_json

Message = dict[str, Any]  # its role, its content, and any other field that it has
# An example's texts, target and tools.
Content = tuple[Any, Any, Sequence[Any]]

# Of a chat, an example holds the system's message and this many before the assistant's.
_MOST_MESSAGES = 63
_SHARE_GPT_FIELDS = {"from": "role", "value": "content"}
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def messages_of(where: str, chat: Any) -> list[Message]:
    return [_message(where, each) for each in _objects(where, "messages", chat)]


def turns_of(
    where: str, messages: list[Message], offered: Any, *, open_ended: bool, first: int = 1
) -> list[Content]:
    """The examples from message number `first` on. An `open_ended` chat may await its answer."""
    if open_ended and messages and messages[-1]["role"] != "assistant":
        messages = [*messages, {"role": "assistant", "content": NO_REFERENCE}]
    tools = _objects(where, "tools", offered) if offered else []
    system = [message for message in messages[:1] if message["role"] == "system"]
    turns: list[Content] = [
        (
            system + messages[max(len(system), at - _MOST_MESSAGES) : at + 1],
            (own["content"],),
            tools,
        )
        for at, own in enumerate(messages)
        if at >= max(1, first)
        and own["role"] == "assistant"
        and (own["content"].strip() or own.get("tool_calls"))
    ]
    if not turns:
        raise InputError(f'{where}: the chat has no "assistant" message after another message')
    return turns


def _objects(where: str, name: str, value: Any) -> list[dict[str, Any]]:
    """A list of them, which a table's cell holds as JSON, with plain values alone."""
    if isinstance(value, str):
        value = parse_json(value, f"{where}: its {name}'")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{where}: the {name} are not a list of objects")
    text = text_of(where, f"JSON of its {name}", json.dumps(value, ensure_ascii=False, default=str))
    return list(json.loads(text))


def _message(where: str, written: dict[str, Any]) -> Message:
    if "role" not in written:
        written = {_SHARE_GPT_FIELDS.get(name, name): value for name, value in written.items()}
    # Parquet gives each message every field that any has, as null.
    fields = {name: value for name, value in sorted(written.items()) if value is not None}
    if not (role := text_of(where, "role", fields.pop("role", None)).lower()):
        raise InputError(f"{where}: a message has no role")
    content = fields.pop("content", "")
    if isinstance(content, list):
        content = "".join(_part(where, part) for part in content)
    elif not isinstance(content, str):
        content = text_of(where, "content", content)
    return {"role": _SHARE_GPT_ROLES.get(role, role), "content": content} | fields


def _part(where: str, part: Any) -> str:
    if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
        raise InputError(f"{where}: a message has a part that is not text, such as an image")
    return text
