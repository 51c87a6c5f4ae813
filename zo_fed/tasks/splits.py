"""One split of a run's task, from which batches are drawn by index."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from zo_fed.errors import InputError
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.chats import check_fields
from zo_fed.tasks.digests import digest_of_pairs
from zo_fed.tasks.options import EvaluationOptions
from zo_fed.tasks.prompts import Encoder
from zo_fed.tasks.rows import Rows
from zo_fed.tasks.task import ImageTask, ModuleTask, TextTask
from zo_fed.tasks.templates import MOST_LABELS
from zo_fed.zo.addresses import choose

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Numbers = NDArray[np.integer]


class TextSplit:
    """A row is tokenized when it is used."""

    def __init__(self, task: TextTask, rows: Rows, tokenizer: Tokenizer, encoder: Encoder) -> None:
        self.rows, self.encoder, self._task = rows, encoder, task
        check_fields(tokenizer, rows.chat_fields)
        self.digest, self.label_names = rows.digest, list(task.answers)
        self.labels: Numbers | None = np.asarray(rows.labels) if task.answers else None
        self.groups: Numbers = np.asarray(rows.groups)
        if task.category:
            self.labels, self.label_names = self.groups, rows.group_names[:MOST_LABELS]
            self.labels = self.labels if len(rows.group_names) <= MOST_LABELS else None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def questions(self) -> Numbers:
        """Each row's question, numbered in the order of their first rows."""
        if not self._task.grouped_by:
            return np.arange(len(self))
        numbers: dict[object, int] = {}
        texts = (self.rows[index].texts for index in range(len(self)))
        asked = (self._task.question_of(own) for own in texts if isinstance(own, dict))
        return np.array([numbers.setdefault(question, len(numbers)) for question in asked])

    def batch(self, indices: Iterable[int]) -> Batch:
        return self.encoder.batch([self.rows[index] for index in indices])

    def check(self, indices: Iterable[int]) -> None:
        """Refuse now, and not hours into the run, a row that cannot be cut to the model's length.

        Only rows whose uncuttable parts have more bytes than half its positions are tokenized.
        """
        enough = self.encoder.positions // 2
        for row in (self.rows[index] for index in indices if self.rows.size(index) > enough):
            fixed = (
                [] if isinstance(row.target, int) or self._task.cuts_answers else [row.target[0]]
            )
            if isinstance(row.texts, list):
                fixed = [str(row.texts[-1]), str(row.tools)]
            elif self._task.context:
                fixed += [
                    text for name, text in row.texts.items() if name not in self._task.context
                ]
            if len("".join(fixed).encode()) > enough:
                self.encoder.batch([row])


class PairSplit:
    def __init__(
        self, task: ModuleTask | ImageTask, name: str, folder: Path | None, needs_labels: bool
    ) -> None:
        self._task, self._pairs, self._needs_labels = task, task.data(name, folder), needs_labels
        if not len(self):
            raise InputError(f"the task has no {name} examples")
        self.groups, self.questions = np.zeros(len(self), np.int8), np.arange(len(self))

    def __len__(self) -> int:
        return len(self._pairs)

    @cached_property
    def digest(self) -> str:
        return digest_of_pairs(self._pairs)

    @cached_property
    def labels(self) -> Numbers | None:
        """Where the targets are class numbers. Reading every pair for them may be slow."""
        targets = getattr(self._pairs, "targets", None)
        if targets is None and self._needs_labels:
            targets = [self._pairs[index][1] for index in range(len(self))]
        found = np.asarray(targets)
        classes = found.ndim == 1 and found.dtype.kind in "iu"
        return found if classes and 0 <= found.min() <= found.max() < MOST_LABELS else None

    @property
    def label_names(self) -> Sequence[str]:
        if isinstance(self._task, ImageTask):
            return self._task.labels
        return [] if self.labels is None else list(map(str, range(self.labels.max() + 1)))

    def batch(self, indices: Iterable[int]) -> Pairs:
        return Pairs([self._pairs[index] for index in indices])

    def check(self, indices: Iterable[int]) -> None:
        """Any pair fits."""


class Part:
    """Some of a split's examples."""

    def __init__(self, whole: TextSplit | PairSplit, indices: Numbers) -> None:
        self._whole, self._indices = whole, indices
        content = whole.digest.encode() + indices.astype("<i8").tobytes()
        self.digest = hashlib.sha256(content).hexdigest()[:32]
        self.labels = None if whole.labels is None else whole.labels[indices]
        self.label_names = whole.label_names
        self.groups, self.questions = (
            np.unique(numbers[indices], return_inverse=True)[1]
            for numbers in (whole.groups, whole.questions)
        )

    def __len__(self) -> int:
        return len(self._indices)

    def batch(self, indices: Iterable[int]) -> Batch | Pairs:
        return self._whole.batch(self._indices[list(indices)].tolist())

    def check(self, indices: Iterable[int]) -> None:
        self._whole.check(self._indices[list(indices)].tolist())


Split = TextSplit | PairSplit | Part


def sample(split: Split, count: int, *address: int | str) -> Numbers:
    """The rows of `count` whole questions."""
    chosen = choose(count, int(split.questions.max()) + 1, *address)
    return np.flatnonzero(np.isin(split.questions, chosen))


def validation_batches(
    options: EvaluationOptions, split: Split, part: int = 0, parts: int = 1
) -> Iterator[Batch | Pairs]:
    """Clients that score common data each take one of several parts."""
    chosen = sample(split, options.eval_examples or len(split), options.eval_seed, "validation")
    chosen = chosen[split.questions[chosen] % parts == part]
    for start in range(0, len(chosen), options.test_batch_size):
        yield split.batch(chosen[start : start + options.test_batch_size].tolist())
