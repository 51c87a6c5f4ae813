"""From rows to tokens: fill the prompt, cut its context if it is too long, and add the answers."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from zo_fed.errors import InputError
from zo_fed.tasks.batches import Answers, Batch, Example, Question
from zo_fed.tasks.chats import Chat
from zo_fed.tasks.messages import Message
from zo_fed.tasks.options import Kind, TaskOptions
from zo_fed.tasks.rows import TextRow
from zo_fed.tasks.task import TextTask
from zo_fed.tasks.templates import columns_of, fill, literal, marks_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_BY_DEFAULT = 2048
# A limit must leave the data this many tokens, or half of its own.
_LEAST_ROOM = 8

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # The positions of each part that may be cut.
    contexts: Sequence[Sequence[int]]
    # The position of the token whose logits are read, if that is not the last.
    read: int | None = None
    # The position from which the tokens are those of a pair's second text, if they are marked.
    second: int | None = None


@dataclass(frozen=True)
class Frame:
    """The special tokens that a model has before a text, between a pair of them, and after."""

    start: Tokens
    between: Tokens = ()
    end: Tokens = ()
    marks_second: bool = False


def frame_of(tokenizer: PreTrainedTokenizerBase, kind: Kind) -> Frame:
    if kind == "causal":
        first = tokenizer("a")["input_ids"][0]
        unknown = first == tokenizer.unk_token_id != tokenizer.bos_token_id
        return Frame((first,) if first in tokenizer.all_special_ids and not unknown else ())
    pair = tokenizer("a", "a", return_special_tokens_mask=True)
    tokens = tuple(pair["input_ids"])
    texts = [at for at, special in enumerate(pair["special_tokens_mask"]) if not special]
    half = len(texts) // 2
    between = tokens[texts[half - 1] + 1 : texts[half]] or tuple(
        tokenizer(" ", add_special_tokens=False)["input_ids"]
    )
    return Frame(
        tokens[: texts[0]], between, tokens[texts[-1] + 1 :], any(pair.get("token_type_ids", ()))
    )


def _shown(task: TextTask, demonstrations: Sequence[TextRow]) -> str:
    """Each with its right answer, and then an empty line."""
    shown = ""
    for row in demonstrations:
        if isinstance(row.texts, list):
            raise InputError("--demonstrations are for prompts; a chat holds its own earlier turns")
        if isinstance(row.target, int):
            answer = fill(list(task.answers.values())[row.target], row.texts)[0]
        else:
            answer = row.target[0]
        text = fill(
            task.prompt, {**row.texts, **{m: answer if m == "mask" else " " for m in task.marks}}
        )[0]
        if "mask" not in task.marks:
            text += answer if text[-1:].isspace() or answer[:1].isspace() else f" {answer}"
        shown += f"{text}\n\n"
    return shown


def _each_can_win(answers: Sequence[Tokens]) -> bool:
    """By mean logits, an answer may never be the likeliest if other answers make up its tokens."""
    sets = [set(answer) for answer in answers]
    return all(
        own != set().union(*(other for other in sets if other is not own and other <= own))
        for own in sets
    )


class Encoder:
    """The tokenizer's `model_max_length` is taken for the model's number of positions."""

    def __init__(
        self,
        task: TextTask,
        options: TaskOptions,
        tokenizer: PreTrainedTokenizerBase,
        kind: Kind,
        demonstrations: Sequence[TextRow] = (),
    ) -> None:
        self._task = task = replace(
            task, prompt=literal(_shown(task, demonstrations)) + task.prompt
        )
        self._tokenizer, self._kind, self._frame = tokenizer, kind, frame_of(tokenizer, kind)
        if kind == "masked" and tokenizer.mask_token_id is None:
            raise InputError("--large-model: its tokenizer has no mask token")
        self.positions = int(tokenizer.model_max_length)
        self._longest = options.max_length or _LONGEST_BY_DEFAULT
        # Room for decoding, but for no more than half of a short model.
        self._room = 0 if task.answers else min(options.max_new_tokens, self.positions // 2)
        self._limit = min(self._longest, self.positions - self._room)
        self._date = options.template_date
        self._answer = lru_cache(4096)(self._encode_answer)
        self._ends_line = task.one_line and kind != "encoder-decoder"
        self._end = (
            () if self._ends_line or tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
        )

        bare = self._filled(dict.fromkeys(columns_of(task.prompt), ""))[1]
        what = "the prompt with its demonstrations" if demonstrations else "the prompt"
        self._check_room(what, len(bare.tokens))

        # Answers that are the same for every row may be scored at one token of the prompt alone.
        self._fixed: Answers | None = None
        if kind == "classifier":
            self._fixed = tuple(range(len(task.answers)))
        elif task.answers and not any(map(columns_of, task.answers.values())):
            prompt = fill(task.prompt, dict.fromkeys(columns_of(task.prompt), "a"))[0]
            prompt = "a" if kind == "masked" else prompt
            answers = [self._after(prompt, fill(a, {})[0]) for a in task.answers.values()]
            if len(set(answers)) < len(answers) or not all(answers):
                raise InputError("this model's tokenizer cannot tell the task's answers apart")
            by_mean = options.answer_scoring == "mean-logit" or kind == "masked"
            if all(len(tokens) == 1 for tokens in answers):
                self._fixed = tuple(tokens[0] for tokens in answers)
            elif by_mean and _each_can_win(answers):
                self._fixed = tuple(answers)
            elif kind == "masked":
                raise InputError(
                    "--answers: one answer consists only of tokens that other answers have too, "
                    "so a masked model cannot choose it; reword it"
                )

    def batch(self, rows: Sequence[TextRow], *, in_order: bool = False) -> Batch:
        encoded = [self._encode(row) for row in rows]
        if not (self._task.answers or in_order):  # a pass pads its examples to its longest answer
            encoded.sort(key=lambda each: len(each[0][0].targets))
        examples = [example for own, _ in encoded for example in own]
        return Batch(examples, self._fixed, [question for _, question in encoded])

    def _check_room(self, what: str, own_tokens: int) -> None:
        if self._limit - own_tokens >= min(_LEAST_ROOM, self._limit // 2):
            return
        if self._limit == self._longest:
            raise InputError(
                f"--max-length={self._limit} leaves no room for the data, since {what} alone has "
                f"{own_tokens} tokens; raise --max-length"
            )
        raise InputError(
            f"{what} alone has {own_tokens} tokens, and this model allows no --max-length over "
            f"{self._limit}, so there is no room for the data; shorten it"
        )

    def _encode(self, row: TextRow) -> tuple[list[Example], Question]:
        task = self._task
        group: tuple[str, ...] = ()
        label, references = (row.target, ()) if isinstance(row.target, int) else (-1, row.target)
        if isinstance(row.texts, list):
            prompt, answer, cut = self._chat(row, row.texts)
            answers = [answer]
            if self._tokenizer.chat_template:  # which may rewrite the content, or add tool calls
                references = (str(self._tokenizer.decode(list(answer), skip_special_tokens=True)),)
        else:
            (text, prompt), cut = self._filled(row.texts), False
            group = task.question_of(row.texts)
            if self._fixed:
                answers = [(label,)]
            elif task.answers:
                answers = [self._after(text, fill(a, row.texts)[0]) for a in task.answers.values()]
            else:
                answer_text = references[0] + "\n" if self._ends_line else references[0]
                answer = self._after(text, answer_text) + self._end
                most = min(self._longest, self.positions) // 2 if task.cuts_answers else None
                answers, cut = [answer[:most]], answer[:most] != answer

        room = max(self._room, *(len(answer) - 1 for answer in answers))
        kept = self._kept(prompt, min(self._longest, self.positions - room))
        tokens = tuple(prompt.tokens[at] for at in kept)
        if not (tokens and all(answers)):
            raise InputError(f"{row.where}: its prompt or an answer has no tokens")
        if (length := len(tokens) + max(map(len, answers)) - 1) > self.positions:
            raise InputError(
                f"{row.where}: even with its context cut it has {length} tokens, and the model "
                f"has {self.positions} positions"
            )
        cut = cut or len(tokens) < len(prompt.tokens)
        tail = 0 if prompt.read is None else len(kept) - bisect(kept, prompt.read)
        second = 0 if prompt.second is None else len(kept) - bisect(kept, prompt.second - 1)
        examples = [Example(tokens + answer[:-1], answer, tail, second) for answer in answers]
        return examples, Question(label, references, len(examples), group, cut, row.whole)

    def _kept(self, prompt: Prompt, limit: int) -> Sequence[int]:
        """The longest context loses its first token, in turn, but keeps some in any case."""
        if (excess := len(prompt.tokens) - limit) <= 0:
            return range(len(prompt.tokens))
        kept = [len(context) for context in prompt.contexts]
        least = max(1, min(self._longest, self.positions) // 8)
        for _ in range(excess):
            if max(kept, default=0) <= least:
                break
            kept[kept.index(max(kept))] -= 1
        pairs = zip(prompt.contexts, kept, strict=True)
        gone = {at for context, count in pairs for at in context[: len(context) - count]}
        return [at for at in range(len(prompt.tokens)) if at not in gone]

    def _filled(self, texts: Mapping[str, str]) -> tuple[str, Prompt]:
        task = self._task
        text, spans = fill(task.prompt, {**texts, **dict.fromkeys(task.marks, "")})
        cuttable = [spans[name] for name in task.context if name in spans] or spans.values()
        marks = marks_in(task.prompt, texts, task.marks)
        return text, self._prompt(text, list(cuttable), marks)

    def _prompt(
        self, text: str, contexts: Sequence[range], marks: Sequence[tuple[int, str]] = ()
    ) -> Prompt:
        """`marks` are the places in the text at which special tokens stand, with their names."""
        frame, first = self._frame, 0
        ends: list[tuple[int, int]] = []  # each token's position, and where it ends in the text
        tokens, second = list(frame.start), None
        read = 0 if self._kind == "classifier" else None
        for last, mark in [*marks, (len(text), "")]:
            found = self._tokenize(text[first:last].rstrip(" "), return_offsets_mapping=True)
            ends += enumerate((first + end for _, end in found["offset_mapping"]), len(tokens))
            tokens, first = tokens + found["input_ids"], last
            if mark == "mask":
                read, tokens = len(tokens), [*tokens, self._tokenizer.mask_token_id]
            elif mark:
                tokens += frame.between
                second = second or (len(tokens) if frame.marks_second else None)
        within = [[at for at, end in ends if end - 1 in span] for span in contexts]
        return Prompt((*tokens, *frame.end), within, read, second)

    def _after(self, prompt: str, answer: str) -> Tokens:
        """An answer's tokens. A space comes before it, unless the prompt ends a line."""
        if self._kind == "encoder-decoder":  # whose answer is a text of its own
            return self._answer("", answer)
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

    def _chat(self, row: TextRow, messages: list[Message]) -> tuple[Prompt, Tokens, bool]:
        """The prompt, the answer, and whether early turns had to go."""
        system = [message for message in messages[:1] if message["role"] == "system"]
        users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        for start in [len(system), *users[1:]]:
            turns = [*system, *messages[start:]]
            prompt, answer = self._turns(row, turns, find_contexts=False)
            if len(prompt.tokens) <= self._limit:
                break
        else:
            roles = ["system", "user", "assistant"] if system else ["user", "assistant"]
            shortest = [{"role": role, "content": "a"} for role in roles]
            bare, _ = self._turns(row._replace(tools=()), shortest, find_contexts=False)
            self._check_room("the chat template", len(bare.tokens))
            prompt, answer = self._turns(row, turns, find_contexts=True)
        return prompt, answer, start > len(system)

    def _turns(
        self, row: TextRow, turns: list[Message], *, find_contexts: bool
    ) -> tuple[Prompt, Tokens]:
        """The last turn is the answer. Finding each earlier one's content takes a rendering."""
        if self._tokenizer.chat_template and self._kind == "causal":
            chat = Chat(self._tokenizer, self._date, row, turns)
            contexts = chat.contents() if find_contexts else []
            return Prompt(chat.prompt, contexts), chat.answer
        text, spans = "", []
        for turn in turns[:-1]:
            text += f"{turn['role'].capitalize()}: {turn['content']}\n"
            spans.append(range(len(text) - len(turn["content"]) - 1, len(text) - 1))
        text += "Assistant:"
        return self._prompt(text, spans), self._after(text, turns[-1]["content"]) + self._end
