"""What a participant checks of the master's messages before it acts on them."""

import json
from collections.abc import Sequence
from typing import get_args, get_type_hints

from pydantic import ValidationError

from zo_fed.config.spec import Spec
from zo_fed.errors import RunError, printable
from zo_fed.protocol import Entry, Instruction
from zo_fed.protocol.encoding import is_finite, size_of
from zo_fed.protocol.replies import SCORING
from zo_fed.zo.terms import DEEPEST, MOST_TERMS, Rule

_RULES = get_args(get_type_hints(Rule)["name"])
_FOR_CLIENTS = (
    Instruction.MEASURE,
    Instruction.CALIBRATE,
    Instruction.CHECK,
    Instruction.LABELS,
    Instruction.MASK,
)


def read_spec(text: str) -> Spec:
    """The master's spec, held to the limits of a participant's own options."""
    try:
        return Spec.of({**json.loads(text)})
    except ValidationError as error:
        name = printable(".".join(map(str, error.errors()[0]["loc"])))
    except (ValueError, TypeError, RecursionError):
        name = "all"
    raise RunError(
        f"this zo-fed does not take the master's options ({name}); use the same version and plugins"
    )


def check_instruction(spec: Spec, own: Sequence[int], round: int, asked: Instruction) -> None:
    """For a participant that serves the client ids `own`, and has the entries up to `round`."""
    ids, kind = asked.client_ids, asked.kind
    clients_score = kind == Instruction.SCORE and spec.eval_on == "clients"
    # Before a run has its labels, the evaluator is asked for its own as a client is.
    last = spec.num_clients if kind == Instruction.LABELS else spec.num_clients - 1
    faults = {
        "is of an unknown kind": kind not in Instruction.Kind.values(),
        "is not for this run": (
            kind == Instruction.MASK and (asked.entries or not spec.secure_aggregation)
        )
        or (kind != Instruction.MASK and (kind == Instruction.LABELS) != spec.lacks_labels),
        "skips or repeats an entry": not _leads_to(round, asked.entries, asked.base_round),
        "has a malformed entry": not all(map(is_well_formed, asked.entries)),
        "is for another client": len(set(ids)) < len(ids)
        or (kind in _FOR_CLIENTS or clients_score) != bool(ids)
        or any(id not in own or id > last for id in ids)
        or (kind in SCORING and not clients_score and spec.num_clients not in own),
    }
    for fault, found in faults.items():
        if found:
            raise RunError(f"the master's instruction {fault}")


def is_well_formed(entry: Entry) -> bool:
    every = [terms for step in entry.steps for terms in step.terms]
    sizes = [size_of(terms.coefficients) for terms in every]
    return (
        entry.rule.name in _RULES
        and 1 <= entry.family.rank <= 256
        and max(sum(sizes), len(entry.steps)) <= MOST_TERMS
        and all(
            size > 0
            and len(terms.indices) in (0, size)
            and is_finite(terms.coefficients)
            and (not terms.columns or (size % terms.columns == 0 and 1 <= terms.depth <= DEEPEST))
            for terms, size in zip(every, sizes, strict=True)
        )
    )


def _leads_to(round: int, entries: Sequence[Entry], goal: int) -> bool:
    for entry in entries:
        if entry.round != round + 1 and not (entry.rule.name == "total" and entry.round > round):
            return False
        round = entry.round
    return round == goal
