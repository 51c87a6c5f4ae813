"""What the master checks of a participant's messages before it acts on them."""

import math
import re
import reprlib

from zo_fed.errors import printable
from zo_fed.methods.calibration import Calibration
from zo_fed.methods.method import Method
from zo_fed.protocol import Goodbye, Instruction, Measurement, Reply, Score, Up
from zo_fed.protocol.encoding import is_finite, plan_of, size_of
from zo_fed.report.records import NOT_METRICS
from zo_fed.tasks.templates import MOST_LABELS
from zo_fed.zo.sketches import SKETCH_SIZE

# Of a message to the master, beyond its scalars; and of one client's label counts.
_MOST_OTHER_BYTES, _MOST_COUNT_BYTES = 2**15, 2**11
# Of one client's confusion matrix, labels or masked report.
_MOST_TABLE_BYTES, _MOST_METRICS = 2**20, 100
SCORING = (Instruction.SCORE, Instruction.TEST)
_METRIC = re.compile(f"(?!({'|'.join(NOT_METRICS)})$)[a-z][a-z0-9_]{{0,39}}")


class Refusal(Exception):
    """Why a participant's stream ends. It is told, and the run goes on without it."""

    def __init__(self, reason: str, cause: Goodbye.Cause = Goodbye.REFUSED) -> None:
        super().__init__(printable(reason))
        self.cause = cause


def check_size(method: Method, asked: Instruction | None, message: Up, clients: int) -> None:
    each = _MOST_COUNT_BYTES
    if asked and asked.kind in (*SCORING, Instruction.LABELS, Instruction.MASK):
        each = _MOST_TABLE_BYTES
    elif asked and asked.client_ids:
        each += sum(4 * size + 32 for size in row_sizes(method, asked))
    if message.ByteSize() > (limit := _MOST_OTHER_BYTES + clients * each):
        raise Refusal(f"its message of {message.ByteSize():,} bytes is over the limit of {limit:,}")


def check_reply(method: Method, asked: Instruction, reply: Reply, *, withheld: bool) -> None:
    """With secure aggregation, a report's rows are `withheld` until they are masked."""
    if reply.base_round != asked.base_round:
        raise Refusal(f"it answered for round {reply.base_round}, not {asked.base_round}")
    if reply.HasField("score") != (asked.kind in SCORING and not asked.client_ids):
        raise Refusal("its reply is of the wrong kind")
    if [measurement.client_id for measurement in reply.measurements] != asked.client_ids:
        raise Refusal("it answered for other clients than it was asked for")
    _check_score(reply.score)
    for measurement in reply.measurements:
        if measurement.HasField("score"):
            _check_score(measurement.score)
        sizes = [size_of(row) for row in measurement.rows]
        fits = not sizes if withheld else _fits(method, asked, sizes)
        if measurement.outcome == Measurement.MEASURED and not fits:
            found, wanted = map(reprlib.repr, (sizes, row_sizes(method, asked)))
            raise Refusal(
                f"its report has the wrong number of scalars: rows of {found}, where the method's "
                f"report_sizes gives {wanted}"
            )
    if len(reply.sketch) not in (0, 0 if asked.kind == Instruction.CATCH_UP else SKETCH_SIZE):
        raise Refusal("its sketch has the wrong length")


def row_sizes(method: Method, asked: Instruction) -> list[int]:
    if asked.kind == Instruction.MEASURE:
        return method.report_sizes(plan_of(asked))
    return [len(Calibration._fields)] if asked.kind == Instruction.CALIBRATE else []


def _check_score(score: Score) -> None:
    names = score.metrics
    if not all(map(_METRIC.fullmatch, names)) or score.headline not in ("", *names):
        raise Refusal("its metrics have names that cannot be stored")
    if len(names) > _MOST_METRICS or len(score.labels) > MOST_LABELS:
        raise Refusal("its score has too many metrics or labels")
    if any(cell >= MOST_LABELS**2 or not count for cell, count in score.confusion.items()):
        raise Refusal("its confusion matrix is malformed")


def is_usable(measurement: Measurement) -> bool:
    return (
        measurement.outcome == Measurement.MEASURED
        and all(map(is_finite, measurement.rows))
        and math.isfinite(measurement.loss)
        and is_finite_score(measurement.score)
        and 0 <= measurement.forward_passes < math.inf
    )


def is_finite_score(score: Score) -> bool:
    return math.isfinite(score.loss + sum(score.metrics.values()))


def _fits(method: Method, asked: Instruction, sizes: list[int]) -> bool:
    if asked.kind == Instruction.MEASURE:
        return -1 not in sizes and method.accepts(sizes, plan_of(asked))
    return sizes == row_sizes(method, asked)
