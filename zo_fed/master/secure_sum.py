"""Secure aggregation on the master: name a cohort, and add up its masked reports."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zo_fed.errors import RunError
from zo_fed.master.collector import Answer
from zo_fed.master.peer import Peer
from zo_fed.master.roster import Roster
from zo_fed.methods.method import Method
from zo_fed.protocol import Instruction, Measurement, Reply, sums
from zo_fed.protocol.replies import Refusal, is_usable, row_sizes


class LostCohort(Exception):
    """A client left before its masked report came. The same question may be asked again."""


class OtherCohort(Exception):
    """A client has masked this report for another cohort, so it can never be summed."""


class SecureSum:
    def __init__(self, method: Method, roster: Roster, timeout: float | None) -> None:
        self._method, self._roster, self._timeout, self._number = method, roster, timeout, 0

    async def open(self, answers: Sequence[Answer]) -> list[Answer]:
        """The answers of clients that have withheld their numbers, each with the cohort's mean.

        Whatever does not average, such as a score or the examples that were cut, is the first's.
        """
        asked, blank = answers[0].asked, answers[0].measurement
        sizes, total = row_sizes(self._method, asked), None
        size = 8 * sums.count_of(asked.kind, sizes, blank)
        for peer, reply in await self._ask(answers):
            for own in reply.measurements:
                if own.outcome == Measurement.OTHER_COHORT:
                    raise OtherCohort
                if len(own.masked) != size:
                    self._roster.refuse(peer, Refusal("its masked report has the wrong length"))
                    raise LostCohort
                words = np.frombuffer(own.masked, "<u8")
                total = words if total is None else total + words
        assert total is not None
        first = sums.from_sum(asked.kind, total.astype(np.int64), sizes, blank, len(answers))
        if total[-1] or not is_usable(first):
            raise RunError(
                f"the masks of {self._roster.name([a.measurement.client_id for a in answers])} do "
                "not cancel. Check that all have the same release of zo-fed, and resume"
            )
        opened: list[Answer] = []
        for answer in answers:
            own = Measurement(rows=first.rows, loss=first.loss, forward_passes=first.forward_passes)
            own = own if opened else first
            own.client_id = answer.measurement.client_id
            opened.append(replace(answer, measurement=own))
        return opened

    async def _ask(self, answers: Sequence[Answer]) -> list[tuple[Peer, Reply]]:
        served: dict[Peer, list[int]] = {}
        for answer in answers:
            served.setdefault(answer.peer, []).append(answer.measurement.client_id)
        if not served.keys() <= self._roster.peers:
            raise LostCohort
        keys = {id: peer.keys[id] for peer, ids in served.items() for id in ids}
        self._number += 1
        cohort, round, pending = sorted(keys), answers[0].asked.base_round, {}
        for peer, ids in served.items():
            asked = Instruction(kind=Instruction.MASK, base_round=round, client_ids=ids)
            asked.cohort.client_ids[:], asked.cohort.number = cohort, self._number
            known = peer.known_keys
            asked.cohort.keys.extend(keys[id] for id in cohort if known.get(id) is not keys[id])
            known.update(keys)
            pending[peer] = peer.ask(asked)
        await asyncio.wait(pending.values(), timeout=self._timeout)
        replies = [(peer, own.result() if own.done() else None) for peer, own in pending.items()]
        if not all(reply for _, reply in replies):
            raise LostCohort
        return [(peer, reply) for peer, reply in replies if reply]
