"""Secure aggregation on a client: it withholds its numbers, and sends them only masked.

It trusts the master with none of the rules. A cohort has at least three clients, whose keys it has
checked itself, and each of its reports goes into the sum of one cohort alone.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from zo_fed.errors import InputError, RunError
from zo_fed.protocol import Instruction, Measurement, sums
from zo_fed.protocol.signed_keys import Credentials, is_authentic, sign_key
from zo_fed.stages.label_union import Integers
from zo_fed.stages.masking import Masks
from zo_fed.stages.options import LARGEST_COHORT, SMALLEST_COHORT
from zo_fed.store.files import replace, storing


class _Withheld(NamedTuple):
    kind: str
    step: int  # which rises from one report of that kind to the next
    context: bytes
    integers: Integers


class SecureClients:
    """Those that one process serves in one stream."""

    def __init__(self, own: Credentials, run: int, ids: Iterable[int], records: Path) -> None:
        self._credentials, self._run = own, run
        self.by_id = {
            id: SecureClient(own, run, id, records / f"{run:08x}-{id}.json") for id in ids
        }
        self._keys: dict[int, bytes] = {}

    def mask(self, asked: Instruction) -> list[Measurement]:
        for signed in asked.cohort.keys:
            if not is_authentic(signed, self._credentials, self._run):
                raise RunError(
                    f"the master passed on a key that client {signed.client_id} has not signed"
                )
            self._keys[signed.client_id] = signed.key
        return [self.by_id[id].mask(asked.cohort, self._keys) for id in asked.client_ids]


class SecureClient:
    """For one stream. The `record` of its cohorts outlasts that, and a restart."""

    def __init__(self, credentials: Credentials, run: int, client_id: int, record: Path) -> None:
        self._run, self._id, self._record = run, client_id, record
        self._masks = Masks(client_id)
        self.signed_key = sign_key(credentials, run, client_id, self._masks.public_key)
        self._withheld: _Withheld | None = None
        self._last_number = 0
        # By the kind of report: the latest step that was masked, and its cohort.
        self._cohorts: dict[str, tuple[int, list[int]]] = {}
        with storing(record):
            record.parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                self._cohorts.update(json.loads(record.read_bytes()) if record.exists() else {})
            except (ValueError, TypeError):
                raise InputError(f"{record} is damaged; delete it") from None

    def withhold(
        self, own: Measurement, asked: Instruction, weight: float, state: bytes, clients: int
    ) -> Measurement:
        """Returns what may be sent now. Masks cancel only among clients in the same `state`."""
        self._withheld = None
        if own.outcome != Measurement.MEASURED:
            return Measurement(client_id=self._id, outcome=own.outcome)
        integers = sums.as_integers(asked.kind, own, weight, min(clients, LARGEST_COHORT))
        if integers is None:
            return Measurement(client_id=self._id, outcome=Measurement.NOT_FINITE)
        plan = asked.kind, asked.base_round, asked.lr, asked.phase, list(asked.message)
        # A method may ignore the phase, so all phases of a round count as one step.
        step = asked.phase if asked.kind == Instruction.CALIBRATE else asked.base_round
        context = repr((self._run, plan, sorted(own.score.metrics))).encode() + state
        self._withheld = _Withheld(Instruction.Kind.Name(asked.kind), step, context, integers)
        return sums.without_numbers(own)

    def mask(self, cohort: Instruction.Cohort, keys: Mapping[int, bytes]) -> Measurement:
        """`keys` are the other clients', once they are known to be authentic."""
        ids, withheld, self._withheld = list(cohort.client_ids), self._withheld, None
        if withheld is None or cohort.number <= self._last_number:
            raise RunError("the master asked for a masked report out of turn")
        self._last_number = cohort.number
        if ids != sorted(set(ids)) or self._id not in ids or len(ids) < SMALLEST_COHORT:
            raise RunError(
                f"the master asked for a sum that is not over this client and at least "
                f"{SMALLEST_COHORT - 1} others"
            )
        if unknown := {*ids} - keys.keys():
            raise RunError(f"the master has not passed on the key of client {min(unknown)}")
        step, earlier = self._cohorts.get(withheld.kind, (-1, ids))
        if withheld.step < step or (withheld.step == step and ids != earlier):
            return Measurement(client_id=self._id, outcome=Measurement.OTHER_COHORT)
        self._cohorts[withheld.kind] = withheld.step, ids
        replace(self._record, [json.dumps(self._cohorts).encode()])

        context = repr((cohort.number, ids)).encode() + withheld.context
        others = {id: keys[id] for id in ids if id != self._id}
        masked = self._masks.masked(withheld.integers.view("u8"), others, context)
        return Measurement(client_id=self._id, masked=masked.astype("<u8").tobytes())
