"""Collect one round's measurements, whoever fails meanwhile."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from zo_fed.config.options import Local, Spec
from zo_fed.federation.checks import is_finite
from zo_fed.federation.peer import Peer
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Instruction, Measurement, Reply
from zo_fed.zo.addresses import shuffle
from zo_fed.zo.schedules import sampled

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


@dataclass(frozen=True)
class Answer:
    peer: Peer
    round: int  # that it was asked in
    measurement: Measurement
    seconds: float  # its share of the time from the request to the reply


class Collection:
    """The sampled clients are asked first. Others stand in for those that are away or fail.

    An asynchronous round ends as soon as it has its answers, and hands on its open requests.
    """

    def __init__(self, roster: Roster, spec: Spec, quorum: Quorum) -> None:
        self._roster, self._spec, self._quorum = roster, spec, quorum
        # The open requests, each with its places.
        self._asked: dict[Peer, tuple[list[int], asyncio.Future[Reply | None]]] = {}

    async def run(self, instruction: Instruction, on_shortage: Callable[[], None]) -> list[Answer]:
        """In the order of their places. There are none if no client's was finite."""
        spec, quorum = self._spec, self._quorum
        hands_on = spec.aggregation_mode == "async" and instruction.kind == Instruction.MEASURE
        needed = min(quorum.answers, spec.commit_replies or 1) if hands_on else quorum.answers
        self._instruction, self._round = instruction, instruction.base_round + 1
        self._sampled = sampled(spec, self._round)
        self._answers: dict[int, Answer] = {}
        # Asking these again would give the same, so they count as having answered.
        self._not_finite: dict[int, Answer] = {}
        self._deadline = -math.inf if hands_on else math.inf
        while True:
            self._take_replies()
            if self._not_finite and not self._asked:
                self._drop_drifted()
            now = time.monotonic()
            late = now >= self._deadline and bool(self._answers)
            enough = len(self._answers) + len(self._not_finite) >= needed
            if not (enough and late):
                self._ask()
            if enough and (late or not self._asked):
                if self._drop_drifted():
                    continue
                break
            if not self._asked:
                on_shortage()
            left = self._deadline - now
            await self._roster.change(left if 0 < left < math.inf else None)

        if self._asked and not hands_on:
            stragglers = sorted(place for places, _ in self._asked.values() for place in places)
            names = self._roster.name(stragglers)
            log.info("Round %d ended without %s (--round-timeout)", self._round, names)
            while self._asked:
                self._asked.popitem()[0].withdraw()
        return [self._answers[place] for place in sorted(self._answers)]

    def _ask(self) -> None:
        busy = sum(len(places) for places, _ in self._asked.values())
        if busy and time.monotonic() < self._deadline:
            # Nobody stands in for these until the others' sketches show that none has drifted.
            busy += len(self._not_finite)
        lacking = len(self._sampled) - len(self._answers) - busy
        if lacking <= 0 or len(self._roster.present) < self._quorum.present:
            return
        held: dict[Peer, list[int]] = defaultdict(list)
        for place in islice(filter(self._is_free, self._candidates()), lacking):
            held[self._roster.seated[place]].append(place)
        for peer, places in held.items():
            instruction = Instruction(places=places)
            instruction.MergeFrom(self._instruction)
            self._asked[peer] = places, peer.ask(instruction)
            self._deadline = min(self._deadline, time.monotonic() + self._quorum.seconds)

    def _candidates(self) -> Iterator[int]:
        yield from self._sampled
        first = set(self._sampled)
        others = shuffle(self._spec.num_clients, self._spec.seed, "stand-ins", self._round)
        yield from (place for place in others.tolist() if place not in first)

    def _is_free(self, place: int) -> bool:
        answered = place in self._answers or place in self._not_finite
        return place in self._roster.present and not (
            answered or self._roster.seated[place].request
        )

    def _take_replies(self) -> None:
        for peer in [peer for peer, (_, reply) in self._asked.items() if reply.done()]:
            if (reply := self._asked.pop(peer)[1].result()) is None:
                continue
            for measurement in reply.measurements:
                seconds, place = peer.seconds / len(reply.measurements), measurement.place
                answer = Answer(peer, reply.base_round + 1, measurement, seconds)
                refused = f"Refused client {place}'s reply for round {answer.round}"
                if self._round - answer.round > self._spec.max_staleness:
                    log.info("%s: it is later than --max-staleness", refused)
                elif is_finite(measurement):
                    self._answers[place] = answer
                else:
                    self._not_finite[place] = answer
                    log.info("%s: it is not finite", refused)

    def _drop_drifted(self) -> bool:
        answered = self._answers | self._not_finite
        self._roster.compare(self._round - 1, [answer.peer for answer in answered.values()])
        dropped = [place for place, answer in answered.items() if answer.peer.drifted]
        for place in dropped:
            self._answers.pop(place, None)
            self._not_finite.pop(place, None)
        return bool(dropped)
