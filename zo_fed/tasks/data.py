"""A run's data in one folder or on the Hub: which examples train, validate, test or are shown."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zo_fed.errors import InputError
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.options import EvaluationOptions, Kind
from zo_fed.tasks.prompts import Encoder
from zo_fed.tasks.rows import Rows, TextRow
from zo_fed.tasks.sources import Hub, splits_of
from zo_fed.tasks.splits import Numbers, PairSplit, Part, Split, TextSplit, sample
from zo_fed.tasks.task import TextTask
from zo_fed.zo.addresses import shuffle

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logging.getLogger(__name__)

# Of the training questions, a tenth is held out where there is no validation split, up to this.
_MOST_HELD_OUT = 1000


class Data:
    """Only a text task has a tokenizer. Each split is read when it is first asked for."""

    def __init__(
        self,
        options: EvaluationOptions,
        folder: Path | None,
        tokenizer: Tokenizer | None,
        kind: Kind = "causal",
    ) -> None:
        self._options, self._folder, self._tokenizer, self._kind = options, folder, tokenizer, kind
        self._task = task = task_of(options, kind)
        source = folder or (task.source if isinstance(task, TextTask) else None)
        self._splits = splits_of(source) if isinstance(task, TextTask) else task.splits(folder)
        # A folder with neither split may be a client's, whose evaluator has the validation file.
        complete = options.hold_out or "test" in self._splits or isinstance(source, Hub)
        self._holds_out = complete and "validation" not in self._splits and options.may_hold_out

    @cached_property
    def training(self) -> Split:
        whole = self._all_training
        left: Numbers = np.setdiff1d(np.arange(len(whole)), np.r_[self._held_out, self._shown])
        if self._options.shots:
            left = self._shots(left, self._options.shots)
        if not len(left):
            raise InputError("no example is left to train on; see --hold-out and --demonstrations")
        self._demonstrate(whole)
        return whole if len(left) == len(whole) else Part(whole, left)

    @cached_property
    def validation(self) -> Split:
        if not self._holds_out:
            return self._demonstrate(self._open("validation"))
        log.info("Holding out %d training examples for validation", len(self._held_out))
        return Part(self._demonstrate(self._all_training), self._held_out)

    @cached_property
    def test(self) -> Split | None:
        """Many a published test file has no labels, which is no reason to stop."""
        if "test" not in self._splits:
            return None
        try:
            return self._demonstrate(self._open("test"))
        except InputError as error:
            log.warning("The test split will not be scored: %s", error)
            return None

    @property
    def set_aside(self) -> str | None:
        """A digest of the training examples that the evaluator reads too, if it reads any."""
        if not (self._holds_out or self._options.demonstrations):
            return None
        return Part(self._all_training, np.r_[self._held_out, self._shown]).digest

    @cached_property
    def _all_training(self) -> TextSplit | PairSplit:
        return self._open("train")

    @cached_property
    def _held_out(self) -> Numbers:
        """The same for every seed."""
        if not self._holds_out:
            return np.zeros(0, np.intp)
        questions = int(self._all_training.questions.max()) + 1
        return sample(self._all_training, min(-(-questions // 10), _MOST_HELD_OUT), "held out")

    @cached_property
    def _shown(self) -> Numbers:
        """The demonstrations. The classes take turns, and then they are shuffled."""
        if not (count := self._options.demonstrations):
            return np.zeros(0, np.intp)
        pool = np.setdiff1d(np.arange(len(self._all_training)), self._held_out)
        if count > len(pool):
            raise InputError(f"--demonstrations={count} is more than the {len(pool)} examples")
        drawn, turns = self._in_classes(pool, "demonstrations")
        first = drawn[np.argsort(turns, kind="stable")[:count]]
        return first[shuffle(count, self._options.seed, "order of demonstrations")]

    def _shots(self, pool: Numbers, count: int) -> Numbers:
        drawn, turns = self._in_classes(pool, "shots")
        classes = self._classes[drawn]
        for label, size in zip(*np.unique(classes, return_counts=True), strict=True):
            if size < count:
                names = self._all_training.label_names
                which = f' of the class "{names[label]}"' if self._classes.any() else ""
                raise InputError(f"--shots={count}, but there are only {size} examples{which}")
        return np.sort(drawn[turns < count])

    def _in_classes(self, pool: Numbers, purpose: str) -> tuple[Numbers, Numbers]:
        """The examples in the seed's order, and how many of its class come before each."""
        drawn = pool[shuffle(len(pool), self._options.seed, purpose)]
        classes, turns = self._classes[drawn], np.zeros(len(pool), np.intp)
        for label in np.unique(classes):
            turns[classes == label] = np.arange(np.count_nonzero(classes == label))
        return drawn, turns

    @cached_property
    def _classes(self) -> Numbers:
        """A task without labels has one."""
        whole = self._all_training
        generates = isinstance(self._task, TextTask) and not self._task.answers
        return np.zeros(len(whole), np.intp) if generates or whole.labels is None else whole.labels

    def encoder(self) -> Encoder:
        """For further rows, with the run's demonstrations."""
        whole = self._all_training if len(self._shown) else None
        return self._encoder(
            [whole.rows[n] for n in self._shown] if isinstance(whole, TextSplit) else []
        )

    def _demonstrate(self, split: TextSplit | PairSplit) -> TextSplit | PairSplit:
        if len(self._shown) and isinstance(split, TextSplit):
            split.encoder = self.encoder()
        return split

    def _open(self, name: str) -> TextSplit | PairSplit:
        task, options = self._task, self._options
        skewed = name == "train" and not getattr(options, "iid", True)
        weighted = name == "train" and getattr(options, "class_weights", None)
        if not isinstance(task, TextTask):
            return PairSplit(task, name, self._folder, skewed or bool(options.shots or weighted))
        assert self._tokenizer is not None
        column = getattr(options, "split_column", None) if name == "train" else None
        task = task if skewed else replace(task, category=None)
        rows = Rows(task, name, self._folder, column or task.category)
        return TextSplit(task, rows, self._tokenizer, self._encoder([]))

    def _encoder(self, demonstrations: list[TextRow]) -> Encoder:
        assert isinstance(self._task, TextTask)
        assert self._tokenizer is not None
        return Encoder(self._task, self._options, self._tokenizer, self._kind, demonstrations)
