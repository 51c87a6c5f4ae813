"""From rows to tokens: fill the prompt, cut its context if it is too long, and add the answers."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from zo_fed.config.options import Spec
from zo_fed.config.templates import columns_of, fill
from zo_fed.errors import InputError, first_line
from zo_fed.tasks.batches import Batch, Example, Question
from zo_fed.tasks.rows import Message, TextRow
from zo_fed.tasks.task import TextTask

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_BY_DEFAULT = 2048
# A noncharacter, which marks where users' words begin and end in a rendered chat.
_MARK = "\ufdd0"

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # The positions of each part that may be cut.
    contexts: Sequence[Sequence[int]]


class Encoder:
    """The tokenizer's `model_max_length` is taken for the model's number of positions."""

    def __init__(self, task: TextTask, spec: Spec, tokenizer: PreTrainedTokenizerBase) -> None:
        self._task, self._tokenizer = task, tokenizer
        self.positions = int(tokenizer.model_max_length)
        self._longest = spec.max_length or _LONGEST_BY_DEFAULT
        # Room for decoding, but for no more than half of a short model.
        self._room = 0 if task.answers else min(spec.max_new_tokens, self.positions // 2)
        first = tokenizer("a")["input_ids"][0]
        self._start = (first,) if first in tokenizer.all_special_ids else ()
        if first == tokenizer.unk_token_id != tokenizer.bos_token_id:
            self._start = ()
        self._answer = lru_cache(4096)(self._encode_answer)
        self._end = (
            () if task.one_line or tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
        )

        # Answers of one token each, whatever the row, need those tokens' logits alone.
        self._single: Tokens | None = None
        if task.answers and not any(map(columns_of, task.answers.values())):
            prompt = fill(task.prompt, dict.fromkeys(columns_of(task.prompt), "a"))[0]
            answers = [self._after(prompt, fill(a, {})[0]) for a in task.answers.values()]
            if len(set(answers)) < len(answers) or not all(answers):
                raise InputError("this model's tokenizer cannot tell the task's answers apart")
            if all(len(tokens) == 1 for tokens in answers):
                self._single = tuple(tokens[0] for tokens in answers)

    def batch(self, rows: Sequence[TextRow]) -> Batch:
        encoded = [self._encode(row) for row in rows]
        if not self._task.answers:  # a pass pads its examples to its longest answer
            encoded.sort(key=lambda each: len(each[0][0].targets))
        examples = [example for own, _ in encoded for example in own]
        return Batch(examples, self._single, [question for _, question in encoded])

    def _encode(self, row: TextRow) -> tuple[list[Example], Question]:
        task, group = self._task, 0
        label, references = (row.target, ()) if isinstance(row.target, int) else (-1, row.target)
        if isinstance(row.texts, list):
            prompt, answer, cut = self._chat(row.where, row.texts, references[0])
            answers = [answer]
        else:
            text, spans = fill(task.prompt, row.texts)
            cuttable = [spans[name] for name in task.context if name in spans] or spans.values()
            prompt, cut = self._prompt(text.rstrip(" "), list(cuttable)), False
            group = zlib.crc32("\0".join(row.texts.get(c, "") for c in task.grouped_by).encode())
            if self._single:
                answers = [(label,)]
            elif task.answers:
                answers = [self._after(text, fill(a, row.texts)[0]) for a in task.answers.values()]
            else:
                answers = [self._after(text, references[0] + "\n" * task.one_line) + self._end]

        room = max(self._room, *(len(answer) - 1 for answer in answers))
        tokens = self._cut(prompt, min(self._longest, self.positions - room))
        if not (tokens and all(answers)):
            raise InputError(f"{row.where}: its prompt or an answer has no tokens")
        if (length := len(tokens) + max(map(len, answers)) - 1) > self.positions:
            raise InputError(
                f"{row.where}: even with its context cut it has {length} tokens, and the model "
                f"has {self.positions} positions"
            )
        cut = cut or len(tokens) < len(prompt.tokens)
        examples = [Example(tokens + answer[:-1], answer) for answer in answers]
        return examples, Question(label, references, len(examples), group, cut)

    def _cut(self, prompt: Prompt, limit: int) -> Tokens:
        """The longest context loses its first token, in turn, but keeps some in any case."""
        if (excess := len(prompt.tokens) - limit) <= 0:
            return prompt.tokens
        kept = [len(context) for context in prompt.contexts]
        least = max(1, min(self._longest, self.positions) // 8)
        for _ in range(excess):
            if max(kept, default=0) <= least:
                break
            kept[kept.index(max(kept))] -= 1
        pairs = zip(prompt.contexts, kept, strict=True)
        gone = {at for context, count in pairs for at in context[: len(context) - count]}
        return tuple(token for at, token in enumerate(prompt.tokens) if at not in gone)

    def _prompt(self, text: str, contexts: Sequence[range]) -> Prompt:
        found = self._tokenize(text, return_offsets_mapping=True)
        ends = list(enumerate((end for _, end in found["offset_mapping"]), len(self._start)))
        within = [[at for at, end in ends if end - 1 in span] for span in contexts]
        return Prompt((*self._start, *found["input_ids"]), within)

    def _after(self, prompt: str, answer: str) -> Tokens:
        """An answer's tokens. A space comes before it, unless the prompt ends a line."""
        bare = prompt.rstrip(" ")
        if bare == prompt and not (prompt[-1:].isspace() or answer[:1].isspace()):
            answer = " " + answer
        return self._answer("a\n" if bare.endswith("\n") else "a", prompt[len(bare) :] + answer)

    def _encode_answer(self, before: str, answer: str) -> Tokens:
        # In context, because some tokenizers split a word at the start of a text differently.
        start, whole, alone = self._tokenize([before, before + answer, answer])["input_ids"]
        return tuple(whole[len(start) :] if whole[: len(start)] == start else alone)

    def _tokenize(self, text: str | list[str], **options: Any) -> Any:
        # A text that spells a special token, such as </s>, stays text.
        options = {"add_special_tokens": False, "split_special_tokens": True} | options
        return self._tokenizer(text, **options)

    def _chat(
        self, where: str, messages: list[Message], answer: str
    ) -> tuple[Prompt, Tokens, bool]:
        """The prompt, the answer, and whether early turns had to go."""
        system = [message for message in messages[:1] if message[0] == "system"]
        starts = [at for at, (role, _) in enumerate(messages) if role == "user"] or [len(system)]
        limit = min(self._longest, self.positions - self._room)
        for start in [len(system), *starts[1:]]:
            turns = [*system, *messages[start:], ("assistant", answer)]
            prompt, tokens = self._render(where, turns)
            if len(prompt.tokens) <= limit:
                break
        return prompt, tokens, start > len(system)

    def _render(self, where: str, turns: list[Message]) -> tuple[Prompt, Tokens]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            past, answer = turns[:-1], turns[-1][1]
            text, spans = "", []
            for role, content in past:
                text += f"{role.capitalize()}: {content}\n"
                spans.append(range(len(text) - len(content) - 1, len(text) - 1))
            text += "Assistant:"
            return self._prompt(text, spans), self._after(text, answer) + self._end

        marked = [
            {"role": role, "content": _MARK + content.replace(_MARK, "") + _MARK}
            for role, content in turns
        ]
        try:
            rendered = str(tokenizer.apply_chat_template(marked, tokenize=False))
        except Exception as error:  # a template raises whatever it likes
            raise InputError(f"{where}: the model's chat template: {first_line(error)}") from None
        text, spans = "", []
        for number, piece in enumerate(rendered.split(_MARK)):
            spans += [range(len(text), len(text) + len(piece))] * (number % 2)
            text += piece

        # The template's special tokens count as such. Those that users spelled stay text.
        found = self._tokenize(text, return_offsets_mapping=True, split_special_tokens=False)
        special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        placed: list[tuple[int, int]] = []  # each token, and its last letter's position
        for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            spelled = token in special and any(end - 1 in span for span in spans)
            own = self._tokenize(text[start:end])["input_ids"] if spelled else [token]
            placed += [(each, end - 1) for each in own]
            if token in special and start >= spans[-1].stop:
                break  # the end of the turn
        asked = [token for token, last in placed if last < spans[-1].start]
        within = [
            [at for at, (_, last) in enumerate(placed) if last in span] for span in spans[:-1]
        ]
        return Prompt(tuple(asked), within), tuple(token for token, _ in placed[len(asked) :])
