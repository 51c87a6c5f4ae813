"""What an engine is given: a batch of tokens for a language model, or of pairs for any module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Example:
    """The loss is the mean cross-entropy of `targets` at the last `len(targets)` positions."""

    tokens: tuple[int, ...]
    targets: tuple[int, ...]

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.tokens[: len(self.tokens) - len(self.targets) + 1]


@dataclass(frozen=True)
class Question:
    """One row of the data. Where its answers have several tokens, each is an example."""

    label: int = -1
    references: tuple[str, ...] = ()
    examples: int = 1
    group: int = 0
    cut: bool = False


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    # The tokens among which the model chooses, which targets index. None is the whole vocabulary.
    answers: tuple[int, ...] | None
    questions: Sequence[Question] = ()

    def __len__(self) -> int:
        return len(self.questions)

    def __add__(self, other: "Batch") -> "Batch":
        questions = [*self.questions, *other.questions]
        return Batch([*self.examples, *other.examples], self.answers, questions)

    @property
    def cut(self) -> int:
        return sum(question.cut for question in self.questions)


@dataclass(frozen=True)
class Pairs:
    """Inputs with their targets."""

    examples: Sequence[tuple[Any, Any]]
    cut = 0

    def __len__(self) -> int:
        return len(self.examples)

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs([*self.examples, *other.examples])
