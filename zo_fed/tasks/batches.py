"""From labelled prompts to token batches: which examples a client gets, and the evaluator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from zo_fed.config.options import Spec
from zo_fed.errors import InputError
from zo_fed.tasks.catalog import TASKS, load_split
from zo_fed.zo.addresses import choose, shuffle

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Example:
    """The loss is the mean cross-entropy of `targets` at the last `len(targets)` positions."""

    tokens: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    # The tokens among which the model chooses, which targets index. None is the whole vocabulary.
    answers: tuple[int, ...] | None


class Split:
    """One split of the task. An example is tokenized when it is used."""

    def __init__(
        self, spec: Spec, split: str, folder: Path | None, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        task = TASKS[spec.dataset]
        self.pairs = load_split(task, split, folder)
        self._tokenizer = tokenizer
        self._max_length = spec.max_length
        first = tokenizer("a")["input_ids"][0]
        self._start = (first,) if first in tokenizer.all_special_ids else ()

        # In context, because some tokenizers split a word at the start of a text differently.
        prompt = task.prompt.format("a")
        bare, *answered = self._encode([prompt + answer for answer in ("", *task.answers)])
        for answer, tokens in zip(task.answers, answered, strict=True):
            if tokens[:-1] != bare:
                raise InputError(f'the answer "{answer}" is not one token for this model')
        self._answers = tuple(tokens[-1] for tokens in answered)

    def batch(self, indices: Iterable[int]) -> Batch:
        prompts, labels = zip(*(self.pairs[index] for index in indices), strict=True)
        kept = self._max_length - len(self._start)
        examples = [
            Example((*self._start, *tokens[-kept:]), (label,))
            for tokens, label in zip(self._encode(list(prompts)), labels, strict=True)
        ]
        return Batch(examples, self._answers)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # A sentence that spells a special token, such as </s>, stays text.
        encoded = self._tokenizer(texts, add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"])


class Shares:
    """The training examples, split evenly among the clients."""

    def __init__(self, spec: Spec, folder: Path | None, tokenizer: PreTrainedTokenizerBase) -> None:
        self._spec = spec
        self._split = Split(spec, "train", folder, tokenizer)
        self._order = shuffle(len(self._split.pairs), spec.seed, "partition")
        if len(self._order) < spec.num_clients:
            raise InputError(
                f"--num-clients={spec.num_clients} is more than the "
                f"{len(self._order)} training examples"
            )

    def batch(self, round: int, place: int, step: int) -> Batch:
        spec = self._spec
        share = self._order[place :: spec.num_clients]
        picks = choose(spec.train_batch_size, len(share), spec.seed, "batch", round, place, step)
        return self._split.batch(share[picks].tolist())


def validation_batches(
    spec: Spec, folder: Path | None, tokenizer: PreTrainedTokenizerBase
) -> Iterator[Batch]:
    split = Split(spec, "validation", folder, tokenizer)
    size = len(split.pairs)
    chosen = choose(spec.eval_examples or size, size, spec.seed, "validation")
    for start in range(0, len(chosen), spec.test_batch_size):
        yield split.batch(chosen[start : start + spec.test_batch_size])
