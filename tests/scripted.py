"""A master without a transport, and clients without a model that move only when told to."""

import asyncio
import zlib
from contextlib import asynccontextmanager

from zo_fed.config.options import Local
from zo_fed.federation.folder import open_run
from zo_fed.federation.master import Master
from zo_fed.federation.peer import Identity
from zo_fed.protocol import Goodbye, Hello, Instruction, Measurement, Ready, Reply, Step, Up
from zo_fed.report.progress import Progress


def true_slopes(place, round):
    return [place + 100.0 * round, float(place**2)]


async def settle():
    for _ in range(12):
        await asyncio.sleep(0)


@asynccontextmanager
async def running(spec, folder, **local):
    """The master, with its task as `task`."""
    with open_run(spec, Local(output_dir=folder, join_wait=0, **local)) as run:
        master = Master(run, Progress(0, spec.iterations))
        master.task = asyncio.create_task(master.run())
        try:
            yield master
        finally:
            master.task.cancel()
            await asyncio.gather(master.task, return_exceptions=True)


class Client:
    """Its weight is the sum of the ledger's slopes. If that drifts, so do the slopes it sends."""

    def __init__(self, **hello):
        self.hello, self.peer, self.goodbye, self.last_reply = hello, None, None, None
        self.rebuilt = False
        self._rebuild()

    def join(self, roster, identity=None):
        self.roster, self.peer, self.goodbye = roster, roster.connect(identity or Identity()), None
        roster.receive(self.peer, Up(hello=Hello(**{"options": "{}"} | self.hello)))
        return self

    def leave(self):
        if self.peer:
            self.roster.disconnect(self.peer)
            self.peer = None

    def send(self, message):
        if self.peer and message:
            self.roster.receive(self.peer, message)

    def step(self, tamper=None):
        """Deal with the master's next message. `tamper` may change a measuring reply."""
        message = self.peer and self.peer._next()
        match message and message.WhichOneof("kind"):
            case "welcome":
                self.place = message.welcome.place
                ready = Ready(fingerprint="0" * 32, round=self.round, checksum=self.checksum)
                ready.rebuilt, self.rebuilt = self.rebuilt, False
                self.send(Up(ready=ready))
            case "instruction":
                self.last_reply = Up(reply=self._answer(message.instruction))
                if tamper and self.last_reply.reply.measurements:
                    tamper(self.last_reply.reply)
                self.send(self.last_reply)
            case "goodbye":
                self.goodbye = message.goodbye
                if self.goodbye.cause == Goodbye.REBUILD:
                    self._rebuild()
                    self.rebuilt = True
                self.leave()

    def _answer(self, instruction):
        for entry in instruction.entries:
            assert entry.round == self.round + 1
            self.round, self.checksum = entry.round, zlib.crc32(entry.SerializeToString())
            self.weight += sum(entry.steps[0].slopes[1:])
        assert self.round == instruction.base_round
        reply = Reply(base_round=self.round)
        if instruction.kind != Instruction.CATCH_UP:
            reply.sketch.extend([1, self.weight + self.drift, 0, 0, 0])
        for place in instruction.places:
            slopes = [slope + self.drift for slope in true_slopes(place, self.round + 1)]
            reply.measurements.append(Measurement(place=place, steps=[Step(slopes=slopes)], loss=1))
        return reply

    def _rebuild(self):
        self.round = self.checksum = self.weight = self.drift = 0


async def finish(master, clients, **step):
    """Let every client work, and join again if it may, until the run is over."""
    for _ in range(400):
        await settle()
        if master.task.done():
            return master.task.result()
        for client in clients:
            if not client.peer and not (client.goodbye and client.goodbye.cause == Goodbye.REFUSED):
                client.join(master.roster)
            client.step(**step)
    raise AssertionError("the run is stuck")
