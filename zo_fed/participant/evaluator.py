"""The evaluator's part: score a replica on the validation or the test examples."""

from collections.abc import Sequence

from zo_fed.participant.replica import Replica
from zo_fed.protocol import Score
from zo_fed.report.waits import counting
from zo_fed.store.pins import SET_ASIDE, TEST_DATA, VALIDATION_DATA
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.data import Data
from zo_fed.tasks.splits import validation_batches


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
        batches = self._test if test else self._validation
        return score(self._replica, batches) if batches else Score(examples=0)


def score(replica: Replica, batches: Sequence[Batch | Pairs]) -> Score:
    """Means over examples, not over batches."""
    with counting(f"Scoring round {replica.round:,}", batches, "batch") as each:
        losses, metrics = replica.learner.score(each)
    headline = replica.learner.headline
    return Score(
        loss=losses.mean(),
        metrics=metrics,
        headline=headline if headline in metrics else next(iter(metrics), ""),
        examples=len(losses),
        cut=sum(batch.cut for batch in batches),
    )
