"""What an engine is given: a batch of tokens for a language model, or of pairs for any module."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Each is a token, or else each is some tokens whose logits are averaged.
Answers = tuple[int, ...] | tuple[tuple[int, ...], ...]


@lru_cache(4)
def pooling_of(answers: Answers) -> tuple[list[int], NDArray[np.float32] | None]:
    """The answers' tokens, and if some have several, their shares as `[answers, tokens]`."""
    each = [np.atleast_1d(answer) for answer in answers]
    if max(map(len, each)) == 1:
        return np.concatenate(each).tolist(), None
    tokens = np.unique(np.concatenate(each))
    shares = [(answer[:, None] == tokens).mean(axis=0) for answer in each]
    return tokens.tolist(), np.array(shares, np.float32)


@dataclass(frozen=True)
class Example:
    """The loss is the mean cross-entropy of `targets`, at as many positions before the `tail`."""

    tokens: tuple[int, ...]
    targets: tuple[int, ...]
    # The tokens after a mask, or after a classifier's first token. They are seen and not read.
    tail: int = 0
    # The last tokens that belong to a pair's second text, for a model that marks those.
    second: int = 0

    @property
    def reads(self) -> range:
        return range(len(self.tokens) - self.tail - len(self.targets), len(self.tokens) - self.tail)

    @property
    def segments(self) -> list[int]:
        return [0] * (len(self.tokens) - self.second) + [1] * self.second

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.tokens[: len(self.tokens) - len(self.targets) + 1]


@dataclass(frozen=True)
class Question:
    """One row of the data. Where its answers are scored by likelihood, each is an example."""

    label: int = -1
    references: tuple[str, ...] = ()
    examples: int = 1
    group: Hashable = ()
    cut: bool = False
    row: str = ""  # all its columns as JSON, for a reward


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    # Those among which the model chooses, which targets index. None is the whole vocabulary.
    answers: Answers | None
    questions: Sequence[Question] = ()

    def __len__(self) -> int:
        return len(self.questions)

    def __add__(self, other: "Batch") -> "Batch":
        questions = [*self.questions, *other.questions]
        return Batch([*self.examples, *other.examples], self.answers, questions)

    def select(self, indices: Sequence[int]) -> "Batch":
        """Some of the questions."""
        each = self._examples_by_question()
        examples = [example for index in indices for example in each[index]]
        return Batch(examples, self.answers, [self.questions[index] for index in indices])

    @property
    def sizes(self) -> list[int]:
        """Each question's tokens."""
        return [sum(len(e.tokens) for e in own) for own in self._examples_by_question()]

    @property
    def distinct_tokens(self) -> int:
        """Its tokens, with each question's prompt counted once."""
        groups = self._examples_by_question() or [[example] for example in self.examples]
        return sum(len(own[0].prompt) + sum(len(e.targets) - 1 for e in own) for own in groups)

    def _examples_by_question(self) -> list[list[Example]]:
        examples = iter(self.examples)
        return [list(islice(examples, question.examples)) for question in self.questions]

    @property
    def cut(self) -> int:
        return [question.cut for question in self.questions].count(True)


@dataclass(frozen=True)
class Pairs:
    """Inputs with their targets."""

    examples: Sequence[tuple[Any, Any]]
    cut = 0

    def __len__(self) -> int:
        return len(self.examples)

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs([*self.examples, *other.examples])

    def select(self, indices: Sequence[int]) -> "Pairs":
        return Pairs([self.examples[index] for index in indices])

    @property
    def sizes(self) -> list[int]:
        return [1] * len(self)
