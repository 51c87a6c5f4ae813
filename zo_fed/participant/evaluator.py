"""Score a replica on validation or test examples, as the evaluator or as a client."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from zo_fed.participant.replica import Replica
from zo_fed.protocol import Score
from zo_fed.protocol.scores import f1_scores
from zo_fed.report.waits import counting
from zo_fed.store.pins import SET_ASIDE, TEST_DATA, VALIDATION_DATA
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.data import Data
from zo_fed.tasks.splits import validation_batches
from zo_fed.tasks.templates import MOST_LABELS


class Evaluator:
    """It reads and tokenizes both splits at once, so that a fault shows before the training."""

    def __init__(self, replica: Replica, data: Data) -> None:
        self._replica, test = replica, data.test
        self._validation = list(validation_batches(replica.spec, data.validation))
        self._test = list(validation_batches(replica.spec, test)) if test else []
        digests = data.validation.digest, test.digest if test else None, data.set_aside
        named = zip((VALIDATION_DATA, TEST_DATA, SET_ASIDE), digests, strict=True)
        self.pins = {name: digest for name, digest in named if digest}

    def score(self, *, test: bool) -> Score:
        return score(self._replica, self._test if test else self._validation)


def score(replica: Replica, batches: Sequence[Batch | Pairs]) -> Score:
    """Means over examples, not over batches."""
    if not batches:
        return Score(examples=0)
    with counting(f"Scoring round {replica.round:,}", batches, "batch") as each:
        losses, metrics, classes = replica.learner.score(each)
    headline = replica.learner.headline
    found = Score(
        loss=losses.mean(),
        metrics=metrics,
        headline=headline if headline in metrics else next(iter(metrics), ""),
        examples=len(losses),
        cut=sum(batch.cut for batch in batches),
    )
    if classes is not None and 0 <= classes.min() <= classes.max() < MOST_LABELS:
        true, predicted = classes.astype(np.intp)
        found.confusion.update(Counter((true * MOST_LABELS + predicted).tolist()))
        found.labels.extend(replica.learner.labels)
        if replica.spec.best_by == "macro_f1":
            found.metrics["macro_f1"] = f1_scores(found)["macro_f1"]
    return found
