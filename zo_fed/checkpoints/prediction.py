"""`zo-fed predict`: a model's answers for new rows, found just as its run scored them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from zo_fed.checkpoints.export import TASK_FILE, TASK_OPTIONS
from zo_fed.checkpoints.replay import Round, data_of, replay
from zo_fed.config.local import Local
from zo_fed.config.spec import Given, ReplaySpec
from zo_fed.engine.hardware import choose_hardware
from zo_fed.errors import InputError, RunError
from zo_fed.models.language import LanguageLearner
from zo_fed.participant.replica import Replica
from zo_fed.report.waits import downloading, waiting
from zo_fed.store.ledger import FILE_NAME
from zo_fed.tasks.cells import EmptyRow
from zo_fed.tasks.columns import WHOLE, Row, pick
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.data import Data
from zo_fed.tasks.examples import example_reader, table_of
from zo_fed.tasks.rows import TextRow
from zo_fed.tasks.task import TextTask

Record = dict[str, Any]


class Predictor:
    """`source` is a run folder or an export."""

    def __init__(self, source: Path, round: Round, given: Given, local: Local) -> None:
        # The training files' columns say nothing of these.
        changes = {"column_names": None, "objective": "loss", **given.values}
        if (source / FILE_NAME).is_file():
            replica = replay(source, round, changes, local)
            data = data_of(source, replica, local.data_dir)
        else:
            replica = _exported(source, round, changes, local)
            data = Data(replica.spec, None, replica.learner.tokenizer, replica.learner.kind)
        learner, task = replica.learner, task_of(replica.spec, replica.learner.kind)
        if not (isinstance(learner, LanguageLearner) and isinstance(task, TextTask)):
            raise InputError(f"predict is for text; for {replica.spec.dataset}, use its export")
        self._learner, self._encoder, self._size = (
            learner,
            data.encoder(),
            replica.spec.test_batch_size,
        )
        self._read = example_reader(replace(task, whole_rows=True))
        self.table, self.round = table_of(task, labelled=False), replica.round
        self.columns = ["prediction", *(f"probability_{label}" for label in learner.labels)]
        self.rows = self.empty = 0

    def predict(self, records: Iterable[Row]) -> Iterator[Record]:
        """Each record, with the new columns. They are None where it has no text."""
        return self._predict(pick(records, self.table))

    def predict_each(self, records: Iterable[Any]) -> Iterator[Record]:
        """One result for each record, even an empty one. A plain text fills the prompt's column."""
        first = next(iter(self.table.layouts[-1].values()))[0]
        named = (each if isinstance(each, dict) else {first: each} for each in records)
        flat = replace(self.table, unnest=lambda record: [record], keeps_empty=True)
        return self._predict(pick(((f"row {n}", each) for n, each in enumerate(named)), flat))

    def _predict(self, rows: Iterator[Row]) -> Iterator[Record]:
        while batch := list(islice(rows, self._size)):
            originals = [values.pop(WHOLE) for _, values in batch]
            if taken := next(
                (n for record in originals for n in self.columns if n in record), None
            ):
                raise InputError(f'{batch[0][0]} already has a column "{taken}"; rename it')
            asked = [self._asked(where, values) for where, values in batch]
            answers = iter(self._answers([row for row in asked if row]))
            for record, row in zip(originals, asked, strict=True):
                self.rows, self.empty = self.rows + 1, self.empty + (row is None)
                values = next(answers) if row else [None] * len(self.columns)
                yield record | dict(zip(self.columns, values, strict=True))

    def _asked(self, where: str, values: Record) -> TextRow | None:
        try:
            return TextRow(where, *self._read(where, values)[-1])  # of a chat, its last turn
        except EmptyRow:
            return None

    def _answers(self, rows: list[TextRow]) -> list[list[Any]]:
        if not rows:
            return []
        learner = self._learner
        if not learner.labels:
            batch = self._encoder.batch(rows, in_order=True)
            return [[text] for text in learner.generate(batch, None)[0]]
        chances = learner.probabilities(self._encoder.batch(rows))
        if not np.isfinite(chances).all():
            raise RunError(f"the model's output from {rows[0].where} on is not finite")
        return [[learner.labels[own.argmax()], *own.round(6).tolist()] for own in chances]


def _exported(folder: Path, round: Round, changes: Record, local: Local) -> Replica:
    if not (file := folder / TASK_FILE).is_file():
        raise InputError(f"{folder} is neither a run folder nor an export with a {TASK_FILE}")
    if round is not None:
        raise InputError(f"--round is for a run folder; {folder} is the export of one round")
    try:
        task = {
            name: v for name, v in json.loads(file.read_bytes()).items() if name in TASK_OPTIONS
        }
        spec = ReplaySpec.of(task | changes | {"large_model": str(folder)})
    except (ValueError, AttributeError):
        raise InputError(f"{file} is damaged; export the run again") from None
    if spec.demonstrations or spec.prefix_tokens:
        raise InputError("a run with demonstrations or a prefix predicts from its run folder alone")
    with waiting("Loading the model", downloading):
        return Replica(spec, choose_hardware(spec.model_dtype, local))
