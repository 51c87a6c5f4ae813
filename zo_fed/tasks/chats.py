"""A chat in the model's own template: the stock tokens, divided into a prompt and an answer.

A template may trim, split or rewrite what it is given. So the tokens come from the messages as they
are, and further renderings only show where in that text each part lies.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import date
from functools import lru_cache
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from zo_fed.errors import InputError, first_line
from zo_fed.tasks.messages import Message
from zo_fed.tasks.rows import TextRow

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# A noncharacter, which no template writes.
_MARK = "\ufdd0"
# Templates rightly ignore a field such as tool_call_id. Without these, it is another chat. Each
# comes with the names by which a template may read it.
_REASONING = ["reasoning_content", "reasoning", "thinking"]
_ESSENTIAL = dict.fromkeys(_REASONING, _REASONING) | {
    "tools": ["tools"],
    "tool_calls": ["tool_calls"],
}


def check_fields(tokenizer: Tokenizer, fields: Mapping[str, str]) -> None:
    """Refuse what would be dropped in silence. Each field comes with a row that has it."""
    words = set(re.findall(r"\w+", str(tokenizer.chat_template or "")))
    for field, where in fields.items():
        if not words or (field in _ESSENTIAL and words.isdisjoint(_ESSENTIAL[field])):
            raise InputError(
                f'{where} has "{field}", and this model has no chat template that uses it; remove '
                "it from the data, or choose a model whose template does"
            )


class _Token(NamedTuple):
    number: int
    end: int  # in the rendered text
    control: bool  # whether it is a special token that the template wrote


class Chat:
    """The last of `turns` is the answer. `day` is the template's today."""

    def __init__(
        self, tokenizer: Tokenizer, day: str | None, row: TextRow, turns: list[Message]
    ) -> None:
        self._tokenizer, self._where = tokenizer, row.where
        self._turns, self._tools = turns, list(row.tools)
        self._day = day
        self._text = self._render(turns, self._tools)

        tokens, span = self._tokenize(), self._answer_span()
        self._asked = [token for token in tokens if token.end <= span.start]
        answer = []
        for token in tokens[len(self._asked) :]:
            answer.append(token.number)
            if token.control and token.end > span.stop:
                break  # the end of the turn
        self.prompt, self.answer = tuple(token.number for token in self._asked), tuple(answer)

    def contents(self) -> list[list[int]]:
        """The positions in the prompt of each message's content."""
        spans = [
            self._locate(at, turn | {"content": _MARK})[0]
            for at, turn in enumerate(self._turns[:-1])
        ]
        plain = [(at, token.end) for at, token in enumerate(self._asked) if not token.control]
        return [[at for at, end in plain if end - 1 in span] for span in spans]

    def _answer_span(self) -> range:
        *past, answer = self._turns
        plain = {field: answer[field] for field in ("role", "name") if field in answer}
        span, usual_start = self._locate(len(past), plain | {"content": _MARK})
        if span.start == usual_start:
            return span
        # Reasoning or a tool call opens the turn in its own way, which the model must learn too.
        asked = self._render(past, self._tools, add_generation_prompt=True)
        return range(min(span.start, len(asked)), span.stop)

    def _locate(self, index: int, marked: Message) -> tuple[range, int]:
        """What differs from a rendering with this message at `index`, and where its mark is."""
        turns = [*self._turns[:index], marked, *self._turns[index + 1 :]]
        before, mark, after = self._render(turns, self._tools).rpartition(_MARK)
        if not mark:  # the template leaves this message out
            return range(0), 0
        text = self._text
        stop = len(text) - _shared_length(text[::-1], after[::-1])
        return range(_shared_length(text, before), stop), len(before)

    def _tokenize(self) -> list[_Token]:
        """The template's special tokens count as such. Those that users spelled stay text."""
        tokenizer, text = self._tokenizer, self._text
        numbers, pattern = _special_tokens(tokenizer)
        spelled = self._spelled(pattern)
        found = tokenizer(
            text, add_special_tokens=False, split_special_tokens=False, return_offsets_mapping=True
        )
        tokens = []
        for number, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            if number in numbers and any(start <= at < end for at in spelled):
                letters = tokenizer.encode(
                    text[start:end], add_special_tokens=False, split_special_tokens=True
                )
                tokens += [_Token(each, end, False) for each in letters]
            else:
                tokens.append(_Token(number, end, number in numbers))
        return tokens

    def _spelled(self, special: re.Pattern[str]) -> list[int]:
        """Where in the text users spelled a special token."""

        def marked(value: Any) -> Any:
            if isinstance(value, dict):
                return {marked(key): marked(each) for key, each in value.items()}
            if isinstance(value, list):
                return [marked(each) for each in value]
            return special.sub(rf"{_MARK}\g<0>{_MARK}", value) if isinstance(value, str) else value

        turns, tools = marked(self._turns), marked(self._tools)
        if (turns, tools) == (self._turns, self._tools):
            return []
        text = self._render(turns, tools)
        ours, theirs = list(special.finditer(self._text)), list(special.finditer(text))
        if len(ours) != len(theirs):
            raise InputError(
                f"{self._where}: a message contains the text of a special token, on which the chat "
                "template acts; remove that token from the data"
            )
        return [
            own.start()
            for own, other in zip(ours, theirs, strict=True)
            if text.endswith(_MARK, 0, other.start()) and text.startswith(_MARK, other.end())
        ]

    def _render(self, turns: list[Message], tools: list[Any], **options: Any) -> str:
        options |= {"tools": tools or None, "tokenize": False}
        try:
            template = _dated(self._tokenizer.get_chat_template(tools=tools or None), self._day)
            return str(
                self._tokenizer.apply_chat_template(turns, chat_template=template, **options)
            )
        except Exception as error:  # a template raises whatever it likes
            raise InputError(
                f"{self._where}: the model's chat template: {first_line(error)}"
            ) from None


@lru_cache(4)
def _dated(template: str, day: str | None) -> str:
    """Transformers passes a template no functions, so a macro takes the place of its clock."""
    if day is None or "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall("%-?[A-Za-z]", template)))
    today = date.fromisoformat(day)
    filled = "".join(f" | replace({each!r}, {today.strftime(each)!r})" for each in directives)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + template


def _shared_length(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 (these are texts, not paths)


@lru_cache(1)
def _special_tokens(tokenizer: Tokenizer) -> tuple[set[int], re.Pattern[str]]:
    """Their numbers, and a pattern that finds them."""
    special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
    longest_first = sorted(special.values(), key=len, reverse=True)
    return set(special), re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
