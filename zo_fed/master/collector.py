"""Drive a phase over the connected clients, and gather their measurements."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from zo_fed.master.drift import DriftCheck
from zo_fed.master.peer import Peer
from zo_fed.master.roster import Roster
from zo_fed.master.rounds import Act, Ask, Phase, Policy, Wait
from zo_fed.protocol import Instruction, Measurement, Reply
from zo_fed.protocol.replies import is_usable
from zo_fed.store.folder import RunFolder
from zo_fed.zo.addresses import shuffle
from zo_fed.zo.sketches import Sketch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    peer: Peer
    asked: Instruction  # perhaps in an earlier round
    measurement: Measurement
    sketch: Sketch
    seconds: float  # its share of the time from the request to the reply


class TooFewAnswers(Exception):
    """Everyone who could be asked has replied, and too few of the replies can be used."""

    def __init__(self, usable: int, unusable: list[Measurement]) -> None:
        self.usable, self.unusable = usable, unusable


class Collector:
    def __init__(
        self, folder: RunFolder, roster: Roster, drift: DriftCheck, on_short: Callable[[], None]
    ) -> None:
        self._folder, self._roster, self._drift, self._on_short = folder, roster, drift, on_short
        self._requests: dict[Peer, tuple[Instruction, asyncio.Future[Reply | None]]] = {}

    async def collect(
        self, instruction: Instruction, policy: Callable[[], Policy], ids: list[int] | None = None
    ) -> list[Answer]:
        """The usable answers of these clients, or else of the round's, in the order of their ids.

        The policy may change meanwhile, as when a client is shut out.
        """
        folder, roster, round = self._folder, self._roster, instruction.base_round + 1
        if not policy().carries_over:
            self._withdraw()
        phase = Phase(
            policy(),
            ids or folder.spec.sampled(round),
            lambda: shuffle(folder.spec.num_clients, folder.spec.seed, "stand-ins", round).tolist(),
            open=self._open_ids(),
        )
        answers: dict[int, Answer] = {}
        while True:
            self._take_replies(phase, answers, round)
            phase.policy = policy()
            for id in roster.shut_out:
                phase.lost(id)
            match phase.next(time.monotonic(), len(roster.present), roster.is_idle):
                case Ask(client_ids):
                    self._ask(client_ids, instruction)
                case Wait(seconds, short_of_clients):
                    if short_of_clients:
                        self._on_short()
                    await roster.change(seconds)
                case Act.COMPARE:
                    peers = {id: answers[id].peer for id in phase.usable | phase.unusable}
                    self._drift.compare(round - 1, peers.values())
                    phase.compared(id for id, peer in peers.items() if peer.drifted)
                case Act.FAIL:
                    unusable = [answers[id].measurement for id in sorted(phase.unusable)]
                    raise TooFewAnswers(len(phase.usable), unusable)
                case Act.FINISH:
                    break
        if phase.open and not phase.policy.carries_over:
            names = roster.name(sorted(phase.open))
            log.info("Round %d ended without %s (--round-timeout)", round, names)
            self._withdraw()
        return [answers[id] for id in sorted(phase.usable)]

    def _ask(self, client_ids: list[int], instruction: Instruction) -> None:
        served: dict[Peer, list[int]] = defaultdict(list)
        for id in client_ids:
            served[self._roster.connected[id]].append(id)
        for peer, ids in served.items():
            (own := Instruction(client_ids=ids)).MergeFrom(instruction)
            self._requests[peer] = own, peer.ask(own)

    def _take_replies(self, phase: Phase, answers: dict[int, Answer], round: int) -> None:
        for peer in [peer for peer, (_, reply) in self._requests.items() if reply.done()]:
            asked, pending = self._requests.pop(peer)
            for id in asked.client_ids:
                phase.lost(id)
            if (reply := pending.result()) is None:
                continue
            for own in reply.measurements:
                refused = f"Refused client {own.client_id}'s reply for round {reply.base_round + 1}"
                if round - 1 - reply.base_round > self._folder.spec.max_staleness:
                    log.info("%s: it is later than --max-staleness", refused)
                    continue
                seconds = peer.seconds / len(reply.measurements)
                answers[own.client_id] = Answer(peer, asked, own, list(reply.sketch), seconds)
                phase.replied(own.client_id, usable=is_usable(own))
                if own.outcome == Measurement.BUDGET_SPENT:
                    log.info("Client %d has spent its privacy budget", own.client_id)
                elif own.client_id in phase.unusable:
                    log.info("%s: it is not finite", refused)

    def _open_ids(self) -> set[int]:
        return {id for asked, _ in self._requests.values() for id in asked.client_ids}

    def _withdraw(self) -> None:
        while self._requests:
            self._requests.popitem()[0].withdraw()
