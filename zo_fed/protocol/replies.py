"""What the master checks of a participant's messages before it acts on them."""

import math
import re
import reprlib

from zo_fed.errors import printable
from zo_fed.methods.calibration import Calibration
from zo_fed.methods.method import Method
from zo_fed.protocol import Goodbye, Instruction, Measurement, Reply, Up
from zo_fed.protocol.encoding import is_finite, plan_of, size_of
from zo_fed.zo.sketches import SKETCH_SIZE

# Of a message to the master, beyond its scalars; and of one client's label counts.
_MOST_OTHER_BYTES, _MOST_COUNT_BYTES = 2**15, 2**11
SCORING = (Instruction.SCORE, Instruction.TEST)
_METRIC = re.compile("(?!(event|round|loss|examples|cut|forward_passes)$)[a-z][a-z0-9_]{0,39}")


class Refusal(Exception):
    """Why a participant's stream ends. It is told, and the run goes on without it."""

    def __init__(self, reason: str, cause: Goodbye.Cause = Goodbye.REFUSED) -> None:
        super().__init__(printable(reason))
        self.cause = cause


def check_size(method: Method, asked: Instruction | None, message: Up, clients: int) -> None:
    sizes = method.report_sizes(plan_of(asked)) if asked and asked.client_ids else []
    limit = _MOST_OTHER_BYTES + clients * (_MOST_COUNT_BYTES + sum(4 * n + 32 for n in sizes))
    if message.ByteSize() > limit:
        raise Refusal(f"its message of {message.ByteSize():,} bytes is over the limit of {limit:,}")


def check_reply(method: Method, asked: Instruction, reply: Reply) -> None:
    if reply.base_round != asked.base_round:
        raise Refusal(f"it answered for round {reply.base_round}, not {asked.base_round}")
    if reply.HasField("score") != (asked.kind in SCORING):
        raise Refusal("its reply is of the wrong kind")
    metrics = reply.score.metrics
    if not all(map(_METRIC.fullmatch, metrics)) or reply.score.headline not in ("", *metrics):
        raise Refusal("its metrics have names that cannot be stored")
    if [measurement.client_id for measurement in reply.measurements] != asked.client_ids:
        raise Refusal("it answered for other clients than it was asked for")
    for measurement in reply.measurements:
        sizes = [size_of(row) for row in measurement.rows]
        if measurement.outcome == Measurement.MEASURED and not _fits(method, asked, sizes):
            found, wanted = map(reprlib.repr, (sizes, method.report_sizes(plan_of(asked))))
            raise Refusal(
                f"its report has the wrong number of scalars: rows of {found}, where the method's "
                f"report_sizes gives {wanted}"
            )
    if len(reply.sketch) not in (0, 0 if asked.kind == Instruction.CATCH_UP else SKETCH_SIZE):
        raise Refusal("its sketch has the wrong length")


def is_usable(measurement: Measurement) -> bool:
    return (
        measurement.outcome == Measurement.MEASURED
        and all(map(is_finite, measurement.rows))
        and math.isfinite(measurement.loss)
        and 0 <= measurement.forward_passes < math.inf
    )


def _fits(method: Method, asked: Instruction, sizes: list[int]) -> bool:
    if asked.kind == Instruction.MEASURE:
        return -1 not in sizes and method.accepts(sizes, plan_of(asked))
    return sizes == ([len(Calibration._fields)] if asked.kind == Instruction.CALIBRATE else [])
