"""The master's end of one participant's stream."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from zo_fed.federation.ledger import Ledger
from zo_fed.protocol import Down, Entries, Instruction, Reply


@dataclass
class Traffic:
    """Bytes of messages, to the master and from it."""

    up: int = 0
    down: int = 0


class Peer:
    def __init__(self, ledger: Ledger, traffic: Traffic) -> None:
        self.places: list[int] = []
        self.welcomed = self.ready = False
        # A client gets each entry at once. The evaluator gets those that its next score needs.
        self.follows = False
        self.asked: tuple[Instruction, asyncio.Future[Reply | None]] | None = None
        self._ledger, self._traffic = ledger, traffic
        self._sent_round = 0
        self._outbox: deque[Down] = deque()
        self._news = asyncio.Event()

    def send(self, message: Down) -> None:
        self._outbox.append(message)
        self.wake()

    def wake(self) -> None:
        self._news.set()

    def ask(self, instruction: Instruction) -> asyncio.Future[Reply | None]:
        """The reply to come, or None if the participant leaves first."""
        self.asked = instruction, asyncio.get_running_loop().create_future()
        self.send(Down(instruction=instruction))
        return self.asked[1]

    def settle(self, reply: Reply | None) -> None:
        if self.asked and not self.asked[1].done():
            self.asked[1].set_result(reply)
        self.asked = None

    async def messages(self) -> AsyncIterator[Down]:
        """What the transport should send, up to the goodbye.

        Entries are read from the ledger as the transport asks for them, so a slow or late
        participant costs the master no memory.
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
            needed = self._outbox[0].instruction.base_round  # 0 for any other message
        else:
            needed = self._ledger.rounds if self.follows else 0
        if self._sent_round < needed:
            page = self._ledger.page(self._sent_round, needed)
            self._sent_round = page[-1].round
            return Down(entries=Entries(entries=page, more=self._sent_round < needed))
        return self._outbox.popleft() if self._outbox else None
