"""The evaluator's part: score a replica on the validation examples."""

from collections.abc import Iterable

import numpy as np

from zo_fed.federation.replica import Replica
from zo_fed.protocol import Score
from zo_fed.tasks.batches import Batch


def score(replica: Replica, batches: Iterable[Batch]) -> Score:
    """Means over examples, not over batches."""
    losses, right = np.concatenate([replica.engine.score(batch) for batch in batches], axis=1)
    return Score(loss=losses.mean(), accuracy=right.mean(), examples=len(losses))
