"""A measurement as integers that can be masked and summed, and a sum as one measurement again.

The last integer is always 0. So it is 0 in the sum too, if and only if the masks have cancelled.
"""

from collections.abc import Sequence

import numpy as np

from zo_fed.protocol import Instruction, Measurement, Row
from zo_fed.protocol.encoding import decode_row
from zo_fed.stages import label_union
from zo_fed.stages.label_union import Integers

# Numbers are multiples of one over this, so a sum must stay below 2^33.
_ONE = 2.0**30
# With equal weights, each client has this one, so that small coefficients keep their digits.
EQUAL_WEIGHT = 1024


def as_integers(kind: int, own: Measurement, weight: float, most_clients: int) -> Integers | None:
    """None if a sum over that many clients might overflow."""
    if kind == Instruction.LABELS:
        return np.append(label_union.as_table(own.labels), 0)
    if kind == Instruction.SCORE:
        score = own.score
        means = [score.loss, *(score.metrics[name] for name in sorted(score.metrics))]
        numbers = np.r_[score.cut, score.examples, score.examples * np.array(means)]
    else:
        rows = [weight * decode_row(row) for row in own.rows]
        numbers = np.concatenate([[own.cut, weight, own.loss, own.forward_passes], *rows])
    if not np.abs(numbers).max() * _ONE * most_clients < 2.0**63:
        return None
    return np.append(np.rint(numbers * _ONE).astype(np.int64), 0)


def without_numbers(own: Measurement) -> Measurement:
    """What may be said openly: that it is there, and the names of its metrics."""
    blank = Measurement(client_id=own.client_id)
    if own.HasField("score"):
        blank.score.headline = own.score.headline
        blank.score.metrics.update(dict.fromkeys(own.score.metrics, 0.0))
    return blank


def count_of(kind: int, sizes: Sequence[int], blank: Measurement) -> int:
    """The number of integers, where a report has rows of these sizes."""
    if kind == Instruction.LABELS:
        return label_union.SIZE + 1
    return 4 + len(blank.score.metrics) if kind == Instruction.SCORE else 5 + sum(sizes)


def from_sum(
    kind: int, total: Integers, sizes: Sequence[int], blank: Measurement, clients: int
) -> Measurement:
    """The clients' mean report, their pooled score, or the union of their labels."""
    if kind == Instruction.LABELS:
        return Measurement(labels=label_union.union_of(total[:-1]))
    (cut, weight), rest = np.rint(total[:2] / _ONE).clip(0, 2**32 - 1), total[2:-1] / _ONE
    if kind == Instruction.SCORE:
        pooled, (loss, *metrics) = Measurement(score=blank.score), rest / (weight or 1)
        pooled.score.loss, pooled.score.examples, pooled.score.cut = loss, int(weight), int(cut)
        pooled.score.metrics.update(zip(sorted(blank.score.metrics), metrics, strict=True))
        return pooled
    rows = np.split(rest[2:] / (weight or 1), np.cumsum(sizes[:-1], dtype=int))
    return Measurement(
        rows=[Row(values=row.tolist()) for row in rows],
        loss=rest[0] / clients,
        forward_passes=rest[1] / clients,
        cut=int(cut),
    )
