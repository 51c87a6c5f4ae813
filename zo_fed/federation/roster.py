"""Who takes part in a run: admitting participants, and getting answers from their places."""

import asyncio
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from zo_fed.config.options import FINGERPRINT
from zo_fed.federation.folder import RunFolder
from zo_fed.federation.peer import Peer, Traffic
from zo_fed.protocol import (
    Down,
    Goodbye,
    Hello,
    Instruction,
    Measurement,
    Ready,
    Reply,
    Score,
    Up,
    Welcome,
)
from zo_fed.zo.methods import METHODS

log = logging.getLogger(__name__)


class Refusal(Exception):
    """Why a participant may not go on. It is told, and the run goes on without it."""


class Roster:
    """Places 0 to `num_clients` - 1 are the clients'. The next one is the evaluator's."""

    def __init__(self, folder: RunFolder, on_wait: Callable[[str], None]) -> None:
        totals = folder.totals(folder.ledger.rounds)
        self.traffic = Traffic(totals["bytes_up"], totals["bytes_down"])
        self.evaluator_place = folder.spec.num_clients
        self._folder, self._on_wait = folder, on_wait
        self._peers: set[Peer] = set()
        self._seated: dict[int, Peer] = {}
        self._begun = False
        self._farewell: Down | None = None
        self._changed = asyncio.Event()

    # What a transport calls.

    def connect(self, places: Iterable[int] = ()) -> Peer:
        """A new stream. The simulation's brings its places; any other is given one."""
        peer = Peer(self._folder.ledger, self.traffic)
        self._peers.add(peer)
        self._seat(peer, places)
        if self._farewell:
            peer.send(self._farewell)
        return peer

    def receive(self, peer: Peer, message: Up) -> None:
        if peer not in self._peers or self._farewell:
            return
        self.traffic.up += message.ByteSize()
        try:
            match message.WhichOneof("kind"):
                case "hello" if not peer.welcomed:
                    self._welcome(peer, message.hello)
                case "ready" if peer.welcomed and not peer.ready:
                    self._admit(peer, message.ready)
                case "reply" if peer.asked:
                    self._check(message.reply, peer.asked[0])
                    peer.settle(message.reply)
                case kind:
                    raise Refusal(f"it sent a {kind or 'message'} out of turn")
        except Refusal as refusal:
            log.info("Refused %s: %s", self.name(peer.places), refusal)
            peer.send(Down(goodbye=Goodbye(cause=Goodbye.REFUSED, reason=str(refusal))))
            self.disconnect(peer)

    def disconnect(self, peer: Peer) -> None:
        if peer not in self._peers:
            return
        if peer.places and not self._farewell:
            log.info("Lost %s", self.name(peer.places))
        self._peers.remove(peer)
        for place in peer.places:
            del self._seated[place]
        peer.settle(None)
        self._changed.set()

    # What the master calls.

    async def gathered(self, places: Sequence[int]) -> None:
        """Wait until each of these places has a participant that is ready."""
        while absent := [p for p in places if p not in self._seated or not self._seated[p].ready]:
            if absent != [self.evaluator_place]:  # training never waits for the evaluator
                self._on_wait(f"Waiting for {self.name(absent)}")
            await self._change()

    async def measure(self, places: Sequence[int], instruction: Instruction) -> list[Measurement]:
        """A measurement from each place. If its client leaves, the next one there is asked."""
        measured: dict[int, Measurement] = {}
        while missing := [place for place in places if place not in measured]:
            await self.gathered(missing)
            held: dict[Peer, list[int]] = defaultdict(list)
            for place in missing:
                held[self._seated[place]].append(place)
            replies = [peer.ask(_for_places(instruction, own)) for peer, own in held.items()]
            for own, pending in zip(held.values(), replies, strict=True):
                if reply := await pending:
                    measured.update(zip(own, reply.measurements, strict=True))
        return [measured[place] for place in places]

    async def score(self, round: int) -> Score:
        while True:
            await self.gathered([self.evaluator_place])
            instruction = Instruction(kind=Instruction.SCORE, base_round=round)
            if reply := await self._seated[self.evaluator_place].ask(instruction):
                return reply.score

    async def evaluator_absent_for(self, seconds: float) -> None:
        """Return once no evaluator has been connected for this long."""
        while True:
            while self.evaluator_place in self._seated:
                await self._change()
            try:
                async with asyncio.timeout(seconds):
                    self._on_wait(f"Waiting up to {seconds:g} s for the evaluator")
                    while self.evaluator_place not in self._seated:
                        await self._change()
            except TimeoutError:
                return

    def announce(self) -> None:
        """Tell the streams that the ledger has a new entry."""
        for peer in self._peers:
            peer.wake()

    def dismiss(self, goodbye: Goodbye) -> None:
        self._farewell = Down(goodbye=goodbye)
        for peer in self._peers:
            peer.send(self._farewell)

    def name(self, places: Sequence[int]) -> str:
        if not places or list(places) == [self.evaluator_place]:
            return "the evaluator" if places else "a participant"
        listed = ", ".join(map(str, places[:8])) + (
            f" and {len(places) - 8} more" if places[8:] else ""
        )
        return f"client{'s' if places[1:] else ''} {listed}"

    def _welcome(self, peer: Peer, hello: Hello) -> None:
        spec = self._folder.spec
        try:
            given = dict(json.loads(hello.options))
        except (ValueError, TypeError, RecursionError):
            raise Refusal("its options are not a JSON object") from None
        if conflict := spec.conflict(given, free=() if spec.fingerprint else ("fingerprint",)):
            raise Refusal(conflict)
        if not peer.places:
            self._seat(peer, [self._free_place(hello.role)])
        peer.welcomed = True
        peer.send(Down(welcome=Welcome(spec=spec.model_dump_json(), place=peer.places[0])))

    def _free_place(self, role: int) -> int:
        if role == Hello.EVALUATOR:
            if not self._folder.spec.eval_iterations:
                raise Refusal("the run has --eval-iterations=0, so it needs no evaluator")
            if self.evaluator_place in self._seated:
                raise Refusal("the run already has an evaluator")
            return self.evaluator_place
        for place in range(self.evaluator_place):
            if place not in self._seated:
                return place
        raise Refusal(f"the run already has all of its --num-clients={self.evaluator_place}")

    def _seat(self, peer: Peer, places: Iterable[int]) -> None:
        peer.places = list(places)
        self._seated.update(dict.fromkeys(peer.places, peer))
        self._changed.set()

    def _admit(self, peer: Peer, ready: Ready) -> None:
        spec = self._folder.spec
        if not re.fullmatch(FINGERPRINT, ready.fingerprint):
            raise Refusal("its fingerprint is malformed")
        if spec.fingerprint not in (None, ready.fingerprint):
            raise Refusal(
                f"--large-model: the base weights or tokenizer of {ready.model} differ from the "
                f"run's (fingerprint {ready.fingerprint}, not {spec.fingerprint})"
            )
        if not self._begun:
            self._folder.begin(ready.fingerprint)
            self._begun = True
        log.debug("Admitted places %s", peer.places[:8])
        peer.ready, peer.follows = True, self.evaluator_place not in peer.places
        peer.wake()
        self._changed.set()

    def _check(self, reply: Reply, asked: Instruction) -> None:
        if reply.base_round != asked.base_round:
            raise Refusal(f"it answered for round {reply.base_round}, not {asked.base_round}")
        spec = self._folder.spec
        shape = [[len(step.slopes) for step in m.steps] for m in reply.measurements]
        steps = [METHODS[spec.method].report_size(spec.num_pert)] * spec.local_update_steps
        if shape != [[1] if asked.kind == Instruction.CALIBRATE else steps] * len(asked.places):
            raise Refusal("its reply has the wrong number of slopes")
        if reply.HasField("score") != (asked.kind == Instruction.SCORE):
            raise Refusal("its reply is of the wrong kind")

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _for_places(instruction: Instruction, places: list[int]) -> Instruction:
    own = Instruction(places=places)
    own.MergeFrom(instruction)
    return own
