"""`zo-fed simulate`: the same master, and one participant in every other role."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.errors import InputError
from zo_fed.launch.hosting import open_master
from zo_fed.master.master import Master
from zo_fed.master.peer import Identity
from zo_fed.participant.session import Participant
from zo_fed.protocol import Down, Goodbye, Up
from zo_fed.protocol.signed_keys import OWNER, Credentials
from zo_fed.store.folder import RunFolder


def simulate(
    given: Given,
    local: Local,
    command: Sequence[str] | None,
    *,
    quiet: bool = False,
    prepare: Callable[[RunFolder], None] = lambda folder: None,
) -> Path:
    """Returns the run folder."""
    with (
        open_master(given, local, command, "simulated", quiet=quiet) as master,
        ExitStack() as stack,
    ):
        prepare(folder := master.folder)
        ids, scores = range(folder.spec.num_clients + 1), folder.spec.has_evaluator
        participant = Participant(
            Given(), folder.local, True, scores, shares_data_dir=True, ids=ids
        )
        participant.credentials = _own_credentials
        stack.enter_context(closing(participant))
        link = stack.enter_context(closing(_Link(master, ids)))
        while not (participant.goodbye and participant.goodbye.cause == Goodbye.FINISHED):
            sent: Up | None = participant.hello()
            while sent:
                if (received := link.exchange(sent)).goodbye.cause == Goodbye.REFUSED:
                    other_run = f"{folder.path} holds another run"
                    what = other_run if sent.HasField("ready") else "refused a client"
                    raise InputError(f"{what}: {received.goodbye.reason}")
                sent = participant.handle(received)
    return folder.path


def _own_credentials() -> Credentials | None:
    from zo_fed.rpc.credentials import find_credentials

    return find_credentials(Local(), OWNER)


class _Link:
    """The master's end. It runs in a thread of its own, as a notebook's has an event loop already.

    The two take turns: the master runs only while the participant waits for its next message.
    """

    def __init__(self, master: Master, ids: Sequence[int]) -> None:
        self._master, self._ids = master, ids
        self._thread = ThreadPoolExecutor(1, "zo-fed-master")
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._running = self._runner.get_loop().create_task(master.run())

    def exchange(self, message: Up) -> Down:
        return self._thread.submit(self._runner.run, self._exchange(message)).result()

    def close(self) -> None:
        self._runner.get_loop().call_soon_threadsafe(self._running.cancel)
        self._thread.submit(self._runner.close).result()
        self._thread.shutdown()

    async def _exchange(self, message: Up) -> Down:
        if message.HasField("hello"):
            self._peer = self._master.roster.connect(Identity(), self._ids)
            self._messages: AsyncIterator[Down] = self._peer.messages()
        self._master.inbox.receive(self._peer, message)
        following = await anext(self._messages)  # a master that ends says goodbye
        if following.goodbye.cause in (Goodbye.STOPPED, Goodbye.LATER) or self._running.done():
            await self._running  # which raises its error
        return following
