"""What each side checks of the other's messages before it acts on them."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from zo_fed.config.names import FIRST_ORDER
from zo_fed.config.options import Spec
from zo_fed.config.templates import MOST_LABELS
from zo_fed.errors import RunError
from zo_fed.federation.steps import bits_of, size_of
from zo_fed.protocol import SKETCH_SIZE, Entry, Goodbye, Instruction, Measurement, Reply, Step, Up
from zo_fed.zo.methods import METHODS

# Of a message to the master, beyond its scalars.
_MOST_OTHER_BYTES = 2**15
_METRIC = re.compile("(?!(event|round|loss|examples|cut|forward_passes)$)[a-z][a-z0-9_]{0,39}")


class Refusal(Exception):
    """Why a participant's stream ends. It is told, and the run goes on without it."""

    def __init__(self, reason: str, cause: Goodbye.Cause = Goodbye.REFUSED) -> None:
        super().__init__(printable(reason))
        self.cause = cause


def printable(text: str) -> str:
    """The other side's words as one short line, which cannot steer a terminal or forge a log."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:500])


def _report_sizes(spec: Spec, directions: int) -> list[int]:
    return [METHODS[spec.method].report_size(directions)] * spec.local_update_steps


def check_size(spec: Spec, message: Up, places: int) -> None:
    limit = _MOST_OTHER_BYTES + places * (
        5 * MOST_LABELS + sum(4 * size + 32 for size in _report_sizes(spec, spec.most_directions))
    )
    if message.ByteSize() > limit:
        raise Refusal(f"its message of {message.ByteSize():,} bytes is over the limit of {limit:,}")


def check_options(spec: Spec, options: str) -> None:
    try:
        given: dict[str, Any] = {**json.loads(options)}
    except (ValueError, TypeError, RecursionError):
        raise Refusal("its options are not a JSON object") from None
    if conflict := contradiction(spec, given):
        raise Refusal(conflict)


def contradiction(spec: Spec, given: dict[str, Any]) -> str | None:
    """Between a run and a participant's options. Its privacy budget need only be large enough."""
    free = ("dp_epsilon", "dp_delta") * ("dp_epsilon" in given)
    return spec.conflict(given, free=free + ("fingerprint",) * (not spec.fingerprint))


def check_reply(spec: Spec, asked: Instruction, reply: Reply) -> None:
    if reply.base_round != asked.base_round:
        raise Refusal(f"it answered for round {reply.base_round}, not {asked.base_round}")
    if reply.HasField("score") != (asked.kind == Instruction.SCORE):
        raise Refusal("its reply is of the wrong kind")
    if any(not _METRIC.fullmatch(name) for name in reply.score.metrics):
        raise Refusal("its metrics have names that cannot be stored")
    if [measurement.place for measurement in reply.measurements] != asked.places:
        raise Refusal("it answered for other places than it was asked for")
    sizes, bits = _report_sizes(spec, asked.directions), bits_of(spec)
    if asked.kind == Instruction.CALIBRATE:
        sizes, bits = [1], 0
    if any([size_of(step, bits) for step in m.steps] != sizes for m in reply.measurements):
        raise Refusal("its reply has the wrong number of slopes")
    if len(reply.sketch) != (0 if asked.kind == Instruction.CATCH_UP else SKETCH_SIZE):
        raise Refusal("its sketch has the wrong length")


def is_finite(measurement: Measurement) -> bool:
    # Finite float32 values cannot overflow their sum, which is a float64.
    total = sum(sum(step.slopes) + step.scale for step in measurement.steps) + measurement.loss
    return math.isfinite(total) and 0 <= measurement.forward_passes < math.inf


def read_spec(text: str) -> Spec:
    """The master's spec, held to the limits of a participant's own options."""
    try:
        spec = Spec.model_validate_json(text)
    except ValidationError as error:
        name = printable(".".join(map(str, error.errors()[0]["loc"])) or "all")
        raise RunError(
            f"this zo-fed does not take the master's options ({name}); use the same version"
        ) from None
    return spec.resolved()


def check_instruction(spec: Spec, own: Sequence[int], round: int, asked: Instruction) -> None:
    """For a participant that holds the places `own`, and the entries up to `round`."""
    measuring = asked.kind in (Instruction.MEASURE, Instruction.CALIBRATE)
    faults = {
        "is of an unknown kind": asked.kind not in Instruction.Kind.values(),
        "skips or repeats an entry": asked.base_round != round + len(asked.entries)
        or any(entry.round != due for due, entry in enumerate(asked.entries, round + 1)),
        "has an entry of the wrong size": any(not _fits(spec, entry) for entry in asked.entries),
        "has the wrong number of directions": asked.kind == Instruction.MEASURE
        and not spec.num_pert <= asked.directions <= spec.most_directions,
        "is for another place": len(set(asked.places)) < len(asked.places)
        or measuring != bool(asked.places)
        or any(place not in own or place >= spec.num_clients for place in asked.places)
        or (asked.kind == Instruction.SCORE and spec.num_clients not in own),
    }
    for fault, found in faults.items():
        if found:
            raise RunError(f"the master's instruction {fault}")


def _fits(spec: Spec, entry: Entry) -> bool:
    def fits(step: Step) -> bool:
        sizes = [size_of(group, bits_of(spec)) for group in (step, *step.late)]
        some = any(sizes) or spec.method in FIRST_ORDER
        return (
            some
            and len(step.late) <= spec.most_groups
            and all(0 <= size <= spec.most_directions for size in sizes)
        )

    return len(entry.steps) == spec.local_update_steps and all(map(fits, entry.steps))
