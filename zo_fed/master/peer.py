"""The master's end of one participant's stream."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from zo_fed.protocol import Down, Instruction, Reply, SignedKey
from zo_fed.store.ledger import Ledger

_ONLY_ENTRIES = (Instruction.FOLLOW, Instruction.CATCH_UP)


@dataclass
class Traffic:
    """Bytes of messages, to the master and from it."""

    up: int = 0
    down: int = 0


@dataclass(frozen=True)
class Identity:
    """What a participant's credentials allow: any role, unless they name one."""

    client: int | None = None
    evaluator: bool = False
    name: str = field(default="", compare=False)  # in its certificate


@dataclass(frozen=True)
class Request:
    instruction: Instruction
    reply: asyncio.Future[Reply | None]  # None if the participant leaves first
    made: float = field(default_factory=time.perf_counter)


class Stage(IntEnum):
    CONNECTED = 0
    LOADING = 1
    CATCHING_UP = 2
    PRESENT = 3


class Peer:
    def __init__(self, ledger: Ledger, traffic: Traffic, identity: Identity) -> None:
        self.identity = identity
        # If not 0, it confirms the last multiple of this on its way to a later round.
        self.stops_every = 0
        self.ids: list[int] = []
        self.stage = Stage.CONNECTED
        # The last entry that it has confirmed, and its weights' sketch there.
        self.round = 0
        self.sketch: Sequence[float] = ()
        # It was rebuilt from the ledger, and has agreed with no other replica since.
        self.rebuilt = False
        self.drifted = False
        # It is sent the entries up to this one even while there is no request for it.
        self.goal = 0
        # For secure aggregation, by client id: its own, and those that it has been sent.
        self.keys: dict[int, SignedKey] = {}
        self.known_keys: dict[int, SignedKey] = {}
        self.request: Request | None = None
        self.seconds = 0.0  # that its last request took
        self.unanswered: Instruction | None = None
        self._ledger, self._traffic = ledger, traffic
        self._outbox: deque[Down] = deque()
        self._news = asyncio.Event()

    def send(self, message: Down) -> None:
        self._outbox.append(message)
        self._news.set()

    def follow(self, round: int) -> None:
        self.goal = round
        self._news.set()

    def ask(self, instruction: Instruction) -> asyncio.Future[Reply | None]:
        self.request = Request(instruction, asyncio.get_running_loop().create_future())
        self.follow(instruction.base_round)
        return self.request.reply

    def withdraw(self) -> None:
        """Give up on the request. If it has been sent, the peer stays busy until its late reply."""
        if self.unanswered is None or self.unanswered.kind in _ONLY_ENTRIES:
            self.request = None

    def confirm(self, reply: Reply) -> None:
        """Take the reply to the unanswered instruction."""
        assert self.unanswered is not None
        kind, self.unanswered = self.unanswered.kind, None
        if kind != Instruction.MASK:
            self.round, self.sketch = reply.base_round, list(reply.sketch)
        if kind != Instruction.CATCH_UP:
            self.stage = Stage.PRESENT
        if kind not in _ONLY_ENTRIES:
            self.resolve(reply)
        self._news.set()

    def resolve(self, reply: Reply | None) -> None:
        if self.request and not self.request.reply.done():
            self.seconds = time.perf_counter() - self.request.made
            self.request.reply.set_result(reply)
        self.request = None

    async def messages(self) -> AsyncIterator[Down]:
        """What the transport should send, up to the goodbye.

        A page of entries is read from the ledger once the one before it is confirmed, so a slow or
        late participant costs the master no memory, and fills no queue on a thin link.
        """
        while True:
            self._news.clear()
            if (message := self._next()) is None:
                await self._news.wait()
                continue
            self._traffic.down += message.ByteSize()
            yield message
            if message.HasField("goodbye"):
                return

    def _next(self) -> Down | None:
        if self._outbox:
            return self._outbox.popleft()
        if self.unanswered or not (self.request or self.round < self.goal):
            return None
        wanted = Instruction(kind=Instruction.FOLLOW, base_round=self.goal)
        if self.request:
            wanted = self.request.instruction
        every = self.stops_every or 1
        if self.round < (stop := wanted.base_round // every * every) < wanted.base_round:
            wanted = Instruction(kind=Instruction.FOLLOW, base_round=stop)
        behind = self.round < wanted.base_round
        entries = self._ledger.page(self.round, wanted.base_round) if behind else []
        if behind and entries[-1].round < wanted.base_round:
            wanted = Instruction(kind=Instruction.CATCH_UP, base_round=entries[-1].round)
        self.unanswered = wanted
        message = Down(instruction=wanted)
        message.instruction.entries.extend(entries)
        return message
