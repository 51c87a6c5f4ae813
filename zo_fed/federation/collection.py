"""Collect one round's measurements, whoever fails meanwhile."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from zo_fed.config.options import Local, Spec
from zo_fed.federation.checks import is_finite
from zo_fed.federation.peer import Peer
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Instruction, Measurement, Reply
from zo_fed.zo.addresses import choose, shuffle

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quorum:
    # Clients without which training waits, and answers without which a round does.
    present: int
    answers: int
    # After this long, a round that has those answers waits for no more.
    seconds: float

    @classmethod
    def of(cls, spec: Spec, local: Local) -> Self:
        fewest = local.min_clients or (1 if local.round_timeout else spec.num_sample_clients)
        return cls(fewest, min(fewest, spec.num_sample_clients), local.round_timeout or math.inf)


class Collection:
    """The sampled clients are asked first. Others stand in for those that are away or fail."""

    def __init__(
        self, roster: Roster, spec: Spec, quorum: Quorum, instruction: Instruction
    ) -> None:
        self._roster, self._spec, self._quorum = roster, spec, quorum
        self._instruction, self._round = instruction, instruction.base_round + 1
        self._sampled = choose(
            spec.num_sample_clients, spec.num_clients, spec.seed, "clients", self._round
        )
        self._asked: dict[Peer, asyncio.Future[Reply | None]] = {}
        self._open: set[int] = set()  # the places of those
        self._measured: dict[int, tuple[Peer, Measurement]] = {}
        # Asking these again would give the same, so they count as having answered.
        self._not_finite: dict[int, Peer] = {}
        self._deadline = math.inf
        self.sketch: Sequence[float] = ()  # on which the contributors agreed

    async def run(self, on_shortage: Callable[[], None]) -> list[Measurement]:
        """In the order of their places. There are none if no client's was finite."""
        while True:
            self._take_replies()
            self._ask()
            late = time.monotonic() >= self._deadline
            enough = len(self._measured) + len(self._not_finite) >= self._quorum.answers
            if enough and (not self._asked or (late and self._measured)):
                if self._drop_drifted():
                    continue
                break
            if not self._asked:
                on_shortage()
            timed = not late and self._deadline < math.inf
            await self._roster.change(self._deadline - time.monotonic() if timed else None)

        if self._open:
            stragglers = self._roster.name(sorted(self._open))
            log.info("Round %d ended without %s (--round-timeout)", self._round, stragglers)
        for peer in self._asked:
            peer.withdraw()
        self.sketch = next((peer.sketch for peer, _ in self._measured.values()), ())
        return [self._measured[place][1] for place in sorted(self._measured)]

    def _ask(self) -> None:
        lacking = len(self._sampled) - len(self._measured) - len(self._open)
        if not lacking or len(self._roster.present) < self._quorum.present:
            return
        held: dict[Peer, list[int]] = defaultdict(list)
        for place in islice(filter(self._is_free, self._candidates()), lacking):
            held[self._roster.seated[place]].append(place)
        for peer, places in held.items():
            instruction = Instruction(places=places)
            instruction.MergeFrom(self._instruction)
            self._asked[peer] = peer.ask(instruction)
            self._open.update(places)
            self._deadline = min(self._deadline, time.monotonic() + self._quorum.seconds)

    def _candidates(self) -> Iterator[int]:
        yield from self._sampled
        sampled = set(self._sampled)
        others = shuffle(self._spec.num_clients, self._spec.seed, "stand-ins", self._round)
        yield from (place for place in others.tolist() if place not in sampled)

    def _is_free(self, place: int) -> bool:
        answered = place in self._measured or place in self._not_finite
        return place in self._roster.present and not (
            answered or self._roster.seated[place].request
        )

    def _take_replies(self) -> None:
        for peer in [peer for peer, reply in self._asked.items() if reply.done()]:
            reply = self._asked.pop(peer).result()
            self._open.difference_update(peer.places)
            for measurement in reply.measurements if reply else ():
                if is_finite(measurement):
                    self._measured[measurement.place] = peer, measurement
                else:
                    self._not_finite[measurement.place] = peer
                    log.info(
                        "Refused client %d's reply for round %d: it is not finite",
                        *(measurement.place, self._round),
                    )

    def _drop_drifted(self) -> bool:
        answered = {place: peer for place, (peer, _) in self._measured.items()} | self._not_finite
        drifted = self._roster.drifted(self._round - 1, answered.values())
        dropped = [place for place, peer in answered.items() if peer in drifted]
        for place in dropped:
            self._measured.pop(place, None)
            self._not_finite.pop(place, None)
        return bool(dropped)
