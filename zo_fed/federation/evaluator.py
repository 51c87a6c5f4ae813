"""The evaluator's part: score a replica on the validation examples."""

from collections.abc import Sequence

from zo_fed.federation.replica import Replica
from zo_fed.protocol import Score
from zo_fed.report.waits import counting
from zo_fed.tasks.batches import Batch, Pairs


def score(replica: Replica, batches: Sequence[Batch | Pairs]) -> Score:
    """Means over examples, not over batches."""
    with counting(f"Scoring round {replica.round:,}", batches, "batch") as each:
        losses, metrics = replica.learner.score(each)
    cut = sum(batch.cut for batch in batches)
    return Score(loss=losses.mean(), metrics=metrics, examples=len(losses), cut=cut)
