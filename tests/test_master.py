"""The master's side of the protocol, with scripted participants."""

import asyncio

import pytest

from zo_fed.config.options import Local, Spec
from zo_fed.federation.folder import open_run
from zo_fed.federation.master import Master
from zo_fed.protocol import Goodbye, Hello, Measurement, Ready, Reply, Step, Up
from zo_fed.report.progress import Progress

SPEC = Spec(num_clients=2, num_pert=2, iterations=2, eval_iterations=0, lr=0.1)


def reply(round, slopes):
    measurement = Measurement(steps=[Step(slopes=slopes)], loss=1, forward_passes=1)
    return Up(reply=Reply(base_round=round, measurements=[measurement]))


async def client(roster, answer):
    """Returns what the master sent."""
    peer, received = roster.connect(), []
    roster.receive(peer, Up(hello=Hello(options="{}")))
    roster.receive(peer, Up(ready=Ready(fingerprint="0" * 32)))
    async for message in peer.messages():
        received.append(message)
        if message.HasField("instruction"):
            roster.receive(peer, answer(message.instruction.base_round))
    return received


def run(tmp_path, *scripts):
    async def main():
        with open_run(SPEC, Local(output_dir=tmp_path)) as folder:
            master = Master(folder, Progress(0, 2))
            work = asyncio.gather(*(script(master.roster) for script in scripts), master.run())
            *received, _ = await asyncio.wait_for(work, 30)
            return received, list(folder.ledger.entries(2))

    return asyncio.run(main())


def steady(*slopes):
    return lambda roster: client(roster, lambda round: reply(round, slopes))


def test_slopes_are_averaged_and_each_entry_comes_before_the_next_instruction(tmp_path):
    (first, _, third), entries = run(tmp_path, steady(1, 2), steady(3, -4), steady(9, 9))
    assert [list(entry.steps[0].slopes) for entry in entries] == [[2, -1], [2, -1]]
    kinds = [message.WhichOneof("kind") for message in first]
    assert kinds[:4] == ["welcome", "instruction", "entries", "instruction"]
    assert "already has all of its --num-clients=2" in third[-1].goodbye.reason


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda round: reply(round, [1]), "wrong number of slopes"),
        (lambda round: reply(round + 1, [1, 1]), "answered for round"),
        (lambda round: Up(ready=Ready()), "out of turn"),
    ],
)
def test_a_faulty_client_is_refused_and_its_successor_asked(tmp_path, fault, reason):
    async def faulty_then_sound(roster):
        refused = await client(roster, fault)
        await steady(3, 3)(roster)
        return refused[-1].goodbye

    (_, goodbye), entries = run(tmp_path, steady(1, 1), faulty_then_sound)
    assert goodbye.cause == Goodbye.REFUSED
    assert reason in goodbye.reason
    assert [list(entry.steps[0].slopes) for entry in entries] == [[2, 2], [2, 2]]
