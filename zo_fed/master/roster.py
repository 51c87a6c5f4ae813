"""Who is connected, and how far each has come."""

import asyncio
import heapq
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from zo_fed.master.peer import Identity, Peer, Stage, Traffic
from zo_fed.protocol import Down, Goodbye
from zo_fed.protocol.replies import Refusal
from zo_fed.report.progress import name_clients
from zo_fed.store.ledger import Ledger

log = logging.getLogger(__name__)

# A new entry goes at once to this many idle clients at least, and to this many a second at most.
# Those of a large federation get theirs in batches, the furthest behind first.
_FOLLOWERS_A_ROUND, _FOLLOWERS_A_SECOND = 8, 200
REVOKED = "its certificate is revoked"


class Roster:
    """The ids from 0 to `num_clients` - 1 are the clients'. The next one is the evaluator's."""

    def __init__(self, ledger: Ledger, num_clients: int) -> None:
        last = ledger.round_line(ledger.rounds)
        self.traffic = Traffic(last.get("bytes_up", 0), last.get("bytes_down", 0))
        self.evaluator_id, self._ledger = num_clients, ledger
        self.peers: set[Peer] = set()
        self.connected: dict[int, Peer] = {}
        # The clients whose replicas have caught up.
        self.present: set[int] = set()
        # The names of the certificates that are revoked, and the ids of those that are clients'.
        self.revoked: set[str] = set()
        self.shut_out: set[int] = set()
        # The run's last words, once it is over, and how many streams have been given them.
        self.farewell: Down | None = None
        self.dismissed = 0
        self._announced = time.monotonic()
        self._changed = asyncio.Event()

    def connect(self, identity: Identity, ids: Iterable[int] = ()) -> Peer:
        """A new stream. The simulation's brings its ids; any other is assigned one."""
        self.peers.add(peer := Peer(self._ledger, self.traffic, identity))
        self.assign(peer, ids)
        if self.farewell:
            self._bid_farewell(peer)
        return peer

    def assign(self, peer: Peer, ids: Iterable[int]) -> None:
        peer.ids = list(ids)
        self.connected.update(dict.fromkeys(peer.ids, peer))

    def refuse(self, peer: Peer, refusal: Refusal) -> None:
        if peer in self.peers:
            # The simulation's participant, which has every id, shows the reason itself.
            quiet = refusal.cause in (Goodbye.OCCUPIED, Goodbye.REWIND) or len(peer.ids) > 1
            level = logging.DEBUG if quiet else logging.INFO
            log.log(level, "Refused %s: %s", self.name(peer.ids), refusal)
            peer.send(Down(goodbye=Goodbye(cause=refusal.cause, reason=str(refusal))))
            self._remove(peer)

    def disconnect(self, peer: Peer) -> None:
        if peer in self.peers:
            if peer.ids and not self.farewell:
                log.info("Lost %s", self.name(peer.ids))
            self._remove(peer)

    def revoke(self, identities: Sequence[Identity]) -> None:
        self.revoked = {identity.name for identity in identities}
        self.shut_out = {each.client for each in identities if each.client is not None}
        for peer in [peer for peer in self.peers if peer.identity.name in self.revoked]:
            self.refuse(peer, Refusal(REVOKED))
        self.notify()

    @property
    def members(self) -> int:
        """The number of clients that may take part."""
        return self.evaluator_id - sum(id < self.evaluator_id for id in self.shut_out)

    def missing(self) -> Iterator[int]:
        ids = range(self.evaluator_id)
        return (id for id in ids if id not in self.present and id not in self.shut_out)

    def dismiss(self, goodbye: Goodbye) -> None:
        self.farewell = Down(goodbye=goodbye)
        for peer in self.peers:
            self._bid_farewell(peer)

    def announce(self) -> None:
        """Pass the ledger's new entry on to the clients."""
        now = time.monotonic()
        count = max(_FOLLOWERS_A_ROUND, int(_FOLLOWERS_A_SECOND * (now - self._announced)))
        self._announced = now
        admitted = (peer for peer in self.peers if peer.stage >= Stage.CATCHING_UP)
        followers = (peer for peer in admitted if peer.ids[-1] != self.evaluator_id)
        for peer in heapq.nsmallest(count, followers, key=lambda peer: peer.goal):
            peer.follow(self._ledger.rounds)

    def is_idle(self, client_id: int) -> bool:
        return client_id in self.present and self.connected[client_id].request is None

    def has_clients(self) -> bool:
        return any(id != self.evaluator_id for id in self.connected)

    def name(self, ids: Sequence[int]) -> str:
        if not ids or list(ids) == [self.evaluator_id]:
            return "the evaluator" if ids else "a participant"
        return name_clients(ids[:8], len(ids))

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, seconds: float | None = None) -> None:
        """Wait until a participant has come, answered or gone, or for that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Returns whether the condition came true within that time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def absent_for(
        self,
        seconds: float,
        is_there: Callable[[], bool],
        on_absence: Callable[[], None] = lambda: None,
    ) -> None:
        """Return once somebody has been away for this long."""
        while True:
            await self.until(lambda: not is_there())
            on_absence()
            if not await self.until(is_there, seconds):
                return

    def _bid_farewell(self, peer: Peer) -> None:
        assert self.farewell is not None
        peer.send(self.farewell)
        self.dismissed += 1
        self.notify()

    def _remove(self, peer: Peer) -> None:
        self.peers.remove(peer)
        self.present.difference_update(peer.ids)
        for id in peer.ids:
            del self.connected[id]
        peer.resolve(None)
        self.notify()
