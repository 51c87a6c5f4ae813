"""Who takes part in a run: admitting participants to places, and turning them away."""

import asyncio
import heapq
import logging
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from zo_fed.config.options import FINGERPRINT
from zo_fed.federation.agreement import odd_ones
from zo_fed.federation.checks import Refusal, check_options, check_reply, check_size
from zo_fed.federation.folder import RunFolder
from zo_fed.federation.holdings import Holdings
from zo_fed.federation.peer import Identity, Peer, Stage, Traffic
from zo_fed.protocol import Down, Goodbye, Hello, Ready, Up, Welcome
from zo_fed.report.progress import name_clients

log = logging.getLogger(__name__)

# A place is given out this often within this many seconds at most. Each join may read the ledger.
MOST_JOINS, JOIN_SECONDS = 20, 5.0
# A new entry goes at once to this many idle clients at least, and to this many a second at most.
# Those of a large federation get theirs in batches, the furthest behind first.
_FOLLOWERS_A_ROUND, _FOLLOWERS_A_SECOND = 8, 200
# Asynchronous clients seldom stand at one round together, so they are compared as they pass these.
_COMPARED_EVERY = 8


class Roster:
    """Places 0 to `num_clients` - 1 are the clients'. The next one is the evaluator's."""

    def __init__(self, folder: RunFolder) -> None:
        totals = folder.totals(folder.ledger.rounds)
        self.traffic = Traffic(totals["bytes_up"], totals["bytes_down"])
        self.evaluator_place = folder.spec.num_clients
        self.seated: dict[int, Peer] = {}
        # The clients' places whose replicas have caught up.
        self.present: set[int] = set()
        self.holdings, self._folder = Holdings(folder), folder
        self._peers: set[Peer] = set()
        self._joins: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_JOINS))
        self._passed: dict[int, dict[Peer, Sequence[float]]] = {}  # sketches, by round
        self._begun = False
        self._announced = time.monotonic()
        self._farewell: Down | None = None
        self.dismissed = 0
        self._changed = asyncio.Event()

    # What a transport calls.

    def connect(self, identity: Identity, places: Iterable[int] = ()) -> Peer:
        """A new stream. The simulation's brings its places; any other is given one."""
        peer = Peer(self._folder.ledger, self.traffic, identity)
        peer.stops_every = _COMPARED_EVERY * (self._folder.spec.aggregation_mode == "async")
        self._peers.add(peer)
        self._seat(peer, places)
        if self._farewell:
            self._bid_farewell(peer)
        return peer

    def receive(self, peer: Peer, message: Up) -> bool:
        """Returns whether to read on. A participant speaks only in turn, which limits its rate."""
        if peer not in self._peers or self._farewell:
            return False
        self.traffic.up += message.ByteSize()
        spec, stage = self._folder.spec, peer.stage
        try:
            check_size(spec, message, len(peer.places))
            match message.WhichOneof("kind"):
                case "hello" if stage == Stage.CONNECTED:
                    self._welcome(peer, message.hello)
                case "ready" if stage == Stage.LOADING:
                    self._admit(peer, message.ready)
                case "reply" if peer.unanswered:
                    check_reply(spec, peer.unanswered, message.reply)
                    peer.confirm(message.reply)
                case kind:
                    raise Refusal(f"it sent a {kind or 'message'} out of turn")
        except Refusal as refusal:
            self.refuse(peer, refusal)
            return False
        if stage != peer.stage == Stage.PRESENT:
            self.present.update(set(peer.places) - {self.evaluator_place})
            log.debug("Admitted %s at round %d", self.name(peer.places), peer.round)
        if peer.stops_every and peer.sketch and peer.round % peer.stops_every == 0:
            self._compare_in_passing(peer)
        self._notify()
        return True

    def refuse(self, peer: Peer, refusal: Refusal) -> None:
        if peer in self._peers:
            level = logging.DEBUG if refusal.cause == Goodbye.OCCUPIED else logging.INFO
            log.log(level, "Refused %s: %s", self.name(peer.places), refusal)
            peer.send(Down(goodbye=Goodbye(cause=refusal.cause, reason=str(refusal))))
            self._remove(peer)

    def disconnect(self, peer: Peer) -> None:
        if peer in self._peers:
            if peer.places and not self._farewell:
                log.info("Lost %s", self.name(peer.places))
            self._remove(peer)

    # What the master calls.

    async def change(self, seconds: float | None = None) -> None:
        """Wait until a participant has come, answered or gone, or for that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def announce(self) -> None:
        """Pass the ledger's new entry on to the clients."""
        rounds, now = self._folder.ledger.rounds, time.monotonic()
        count = max(_FOLLOWERS_A_ROUND, int(_FOLLOWERS_A_SECOND * (now - self._announced)))
        self._announced = now
        followers = (
            peer
            for peer in self._peers
            if peer.stage >= Stage.CATCHING_UP and peer.places[-1] != self.evaluator_place
        )
        for peer in heapq.nsmallest(count, followers, key=lambda peer: peer.goal):
            peer.follow(rounds)

    def compare(self, round: int, also: Iterable[Peer] = (), known: Sequence[float] = ()) -> None:
        """Compare the replicas' sketches of a round, and send off those that disagree.

        `also` are peers that may have left since they answered. `known` is a sketch that was agreed
        for that round before, and outvotes them all.
        """
        standing = {p: p.sketch for p in (*self._peers, *also) if p.round == round and p.sketch}
        votes = self._passed.get(round, {}) | standing
        voters = sorted(votes, key=lambda peer: peer.places[0])
        sketches = [votes[peer] for peer in voters] + [known] * (len(voters) + 1) * bool(known)
        if len(sketches) < 2:
            return
        steps = round * self._folder.spec.local_update_steps
        odd = {voters[n] for n in odd_ones(sketches, [peer.rebuilt for peer in voters], steps)}
        reason = f"its replica of round {round} differs from the others"
        for peer in voters:
            if peer in odd:
                self._passed.get(round, {}).pop(peer, None)
                peer.drifted = True
                again = Refusal(f"{reason}, even when rebuilt from the ledger")
                self.refuse(peer, again if peer.rebuilt else Refusal(reason, Goodbye.REBUILD))
            elif len(sketches) - len(odd) > 1:
                peer.rebuilt = False

    def dismiss(self, goodbye: Goodbye) -> None:
        self._farewell = Down(goodbye=goodbye)
        for peer in self._peers:
            self._bid_farewell(peer)

    def name(self, places: Sequence[int]) -> str:
        if not places or list(places) == [self.evaluator_place]:
            return "the evaluator" if places else "a participant"
        return name_clients(places[:8], len(places))

    def _bid_farewell(self, peer: Peer) -> None:
        assert self._farewell is not None
        peer.send(self._farewell)
        self.dismissed += 1
        self._notify()

    def _compare_in_passing(self, peer: Peer) -> None:
        self._passed.setdefault(peer.round, {})[peer] = peer.sketch
        self.compare(peer.round)
        if len(self._passed) > 4:
            del self._passed[min(self._passed)]

    def _welcome(self, peer: Peer, hello: Hello) -> None:
        check_options(self._folder.spec, hello.options)
        if not peer.places:
            place, now = self._place_for(peer.identity, hello), time.monotonic()
            joins = self._joins[place]
            if len(joins) == MOST_JOINS and now - joins[0] < JOIN_SECONDS:
                reason = f"it joined {MOST_JOINS} times in {JOIN_SECONDS:g} s"
                raise Refusal(reason, Goodbye.LATER)
            joins.append(now)
            self._seat(peer, [place])
        peer.stage = Stage.LOADING
        spec = self._folder.spec.model_dump_json()
        peer.send(
            Down(welcome=Welcome(spec=spec, place=peer.places[0], run=self._folder.ledger.run))
        )

    def _place_for(self, identity: Identity, hello: Hello) -> int:
        clients, wish = self.evaluator_place, hello.WhichOneof("wish")
        pinned = hello.pinned_place if wish == "pinned_place" else identity.client
        if hello.role == Hello.EVALUATOR:
            if identity.client is not None:
                raise Refusal(f"its credentials are client {identity.client}'s")
            if not self._folder.spec.eval_iterations:
                raise Refusal("the run has --eval-iterations=0, so it needs no evaluator")
            wanted, taken = [clients], "the run already has an evaluator"
        elif identity.evaluator:
            raise Refusal("its credentials are the evaluator's")
        elif pinned is not None:
            if identity.client not in (None, pinned):
                raise Refusal(
                    f"--client-id={pinned}, but its credentials are for {identity.client}"
                )
            if pinned >= clients:
                raise Refusal(f"it is client {pinned}, but the run's are 0 to {clients - 1}")
            wanted, taken = [pinned], f"the run already has a client {pinned}"
        else:
            former = [hello.former_place] if wish and hello.former_place < clients else []
            wanted = [*former, *range(min(clients, len(self.seated) + 1))]
            taken = f"the run already has all of its --num-clients={clients}"
        for place in wanted:
            if place not in self.seated:
                return place
        raise Refusal(taken, Goodbye.OCCUPIED)

    def _admit(self, peer: Peer, ready: Ready) -> None:
        spec, ledger = self._folder.spec, self._folder.ledger
        if not re.fullmatch(FINGERPRINT, ready.fingerprint):
            raise Refusal("its fingerprint is malformed")
        if spec.fingerprint not in (None, ready.fingerprint):
            raise Refusal(
                "--large-model: the base weights or tokenizer of its model differ from the run's "
                f"(fingerprint {ready.fingerprint}, not {spec.fingerprint})"
            )
        if ready.round and ready.checksum != ledger.checksum(ready.round):
            raise Refusal(f"its round {ready.round} is not this ledger's", Goodbye.REBUILD)
        self.holdings.admit(peer.places, ready, first=not self.present)
        if not self._begun:
            self._folder.begin(ready.fingerprint)
            self._begun = True
        peer.round, peer.rebuilt = ready.round, ready.rebuilt
        # The evaluator gets only the entries that its next score needs.
        peer.follow(0 if peer.places[-1] == self.evaluator_place else ledger.rounds)
        peer.stage = Stage.CATCHING_UP if peer.round < peer.goal else Stage.PRESENT

    def _seat(self, peer: Peer, places: Iterable[int]) -> None:
        peer.places = list(places)
        self.seated.update(dict.fromkeys(peer.places, peer))

    def _remove(self, peer: Peer) -> None:
        self._peers.remove(peer)
        self.present.difference_update(peer.places)
        for place in peer.places:
            del self.seated[place]
        peer.settle(None)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
