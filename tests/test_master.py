"""The master's side of the protocol, with scripted participants."""

import asyncio
import math
import tempfile
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.commands import lines
from tests.scripted import Client, finish, running, settle, true_slopes
from tests.specs import given_of, slopes_of
from zo_fed.errors import RunError
from zo_fed.master.admission import MOST_JOINS
from zo_fed.master.peer import Identity
from zo_fed.protocol import Goodbye, Hello, Measurement, Ready, Score, Up
from zo_fed.store.ledger import Ledger

ROUNDS = 6


def spec(clients=3, sampled=2, **more):
    options = {"num_pert": 2, "iterations": ROUNDS, "eval_iterations": 0, "lr": 0.1}
    return given_of(num_clients=clients, num_sample_clients=sampled, **options | more)


def contributors(folder):
    """Also asserts that each entry is the mean of their true slopes for its round."""
    rounds = lines(folder, "round")
    assert [line["round"] for line in rounds] == list(range(1, ROUNDS + 1))
    with Ledger(folder) as ledger:
        for entry, line in zip(ledger.entries(ROUNDS), rounds, strict=True):
            assert len(set(line["clients"])) == len(line["clients"])
            expected = np.mean([true_slopes(c, entry.round) for c in line["clients"]], axis=0)
            assert slopes_of(entry) == pytest.approx(expected)
    return [line["clients"] for line in rounds]


class Tampering(Client):
    def __init__(self, tamper, **hello):
        super().__init__(**hello)
        self.tamper = tamper

    def step(self):
        super().step(self.tamper)


def run(folder, spec, clients, **local):
    async def main():
        async with running(spec, folder, **local) as master:
            await finish(master, clients)

    asyncio.run(main())


def not_finite(reply):
    reply.measurements[0].rows[0].values[0] = math.nan


FAULTS = {
    "wrong number of scalars": lambda reply: reply.measurements[0].rows[0].values.append(1),
    "answered for round": lambda reply: setattr(reply, "base_round", reply.base_round + 1),
    "other clients": lambda reply: setattr(reply.measurements[0], "client_id", 9),
    "other clients than": lambda reply: reply.measurements.append(reply.measurements[0]),
    "wrong kind": lambda reply: reply.score.CopyFrom(Score(loss=1)),
    "sketch has the wrong length": lambda reply: reply.sketch.pop(),
    "over the limit": lambda reply: reply.sketch.extend([0] * 10_000),
    "not finite": not_finite,
    "is not finite": lambda reply: setattr(reply.measurements[0], "loss", math.inf),
    "it is not finite": lambda reply: setattr(reply.measurements[0], "forward_passes", -1),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_reply_is_refused_and_logged_and_another_client_stands_in(tmp_path, caplog, reason):
    run(tmp_path, spec(), [Tampering(FAULTS[reason]), Client(), Client()])
    assert any("Refused client 0" in line and reason in line for line in caplog.messages)
    assert contributors(tmp_path) == [[1, 2]] * ROUNDS


def test_without_a_stand_in_the_round_ends_with_the_finite_replies(tmp_path):
    run(tmp_path, spec(2, 2), [Tampering(not_finite), Client()])
    assert contributors(tmp_path) == [[1]] * ROUNDS
    with pytest.raises(RunError, match="every client's loss in round 1 is not finite"):
        run(tmp_path / "diverged", spec(), [Tampering(not_finite) for _ in range(3)])


@pytest.mark.parametrize("spoiled", [0, 1, 2])
def test_a_replica_gone_to_nan_is_rebuilt_and_not_stood_in_for(tmp_path, spoiled):
    run(tmp_path / "unbroken", spec(), [Client() for _ in range(3)])
    clients = [Client() for _ in range(3)]
    clients[spoiled].drift = math.nan
    run(tmp_path / "run", spec(), clients, min_clients=3)
    assert clients[spoiled].drift == 0
    assert contributors(tmp_path / "run") == contributors(tmp_path / "unbroken")


class Broken(Client):
    def _rebuild(self):
        super()._rebuild()
        self.drift = 1


@pytest.mark.parametrize("sound", [1, 2])
def test_a_replica_that_is_wrong_even_when_rebuilt_is_turned_away(tmp_path, sound):
    clients = [*(Client() for _ in range(sound)), Broken()]

    async def main():
        async with running(spec(sound + 1, 2), tmp_path) as master:
            with pytest.raises(AssertionError, match="stuck") if sound == 1 else nullcontext():
                await finish(master, clients)
            await finish(master, [*clients, Client()])

    asyncio.run(main())
    assert "even when rebuilt" in clients[-1].goodbye.reason
    contributors(tmp_path)


@pytest.mark.parametrize(
    ("identity", "hello", "cause", "reason"),
    [
        (Identity(), {"pinned_id": 0}, Goodbye.OCCUPIED, "already has a client 0"),
        (Identity(), {"pinned_id": 3}, Goodbye.REFUSED, "the run's are 0 to 2"),
        (Identity(client=1), {"pinned_id": 2}, Goodbye.REFUSED, "credentials are for 1"),
        (Identity(client=1), {"role": Hello.EVALUATOR}, Goodbye.REFUSED, "are client 1's"),
        (Identity(evaluator=True), {}, Goodbye.REFUSED, "are the evaluator's"),
        (Identity(), {"options": "[1]"}, Goodbye.REFUSED, "not a JSON object"),
        (Identity(), {"options": '{"seed": "\\u001b[2J\\n"}'}, Goodbye.REFUSED, "is ?[2J? here"),
    ],
)
def test_a_hello_that_cannot_be_granted(tmp_path, identity, hello, cause, reason):
    async def main():
        async with running(spec(), tmp_path) as master:
            Client().join(master)
            (client := Client(**hello).join(master, identity)).step()
            return client.goodbye

    goodbye = asyncio.run(main())
    assert goodbye.cause == cause
    assert reason in goodbye.reason


def test_ids_follow_certificates_then_wishes_then_order(tmp_path):
    async def main():
        async with running(spec(5), tmp_path) as master:
            wishes = [(3, {"former_id": 1}), (None, {"former_id": 2})]
            wishes += [(None, {"former_id": 2}), (None, {"pinned_id": 4}), (None, {})]
            return [
                Client(**hello).join(master, Identity(client=own)).peer.ids for own, hello in wishes
            ]

    assert asyncio.run(main()) == [[3], [2], [0], [4], [1]]


def test_an_id_is_not_given_out_over_and_over(tmp_path):
    async def main():
        async with running(spec(), tmp_path) as master:
            for _ in range(MOST_JOINS):
                Client(pinned_id=1).join(master).leave()
            clients = [Client(pinned_id=client_id).join(master) for client_id in (1, 2)]
            for client in clients:
                client.step()
            return [client.goodbye for client in clients]

    flooding, other = asyncio.run(main())
    assert (flooding.cause, other) == (Goodbye.LATER, None)


def test_a_client_that_is_still_loading_is_waited_for(tmp_path):
    async def main():
        async with running(spec(), tmp_path, min_clients=1) as master:
            quick, loading = Client().join(master), Client().join(master)
            with pytest.raises(AssertionError, match="stuck"):
                await finish(master, [quick])
            await finish(master, [quick, loading])

    asyncio.run(main())
    assert contributors(tmp_path) == [[0, 1]] * ROUNDS


def test_a_thousand_clients_get_entries_in_batches_and_agree(tmp_path):
    clients = [Client() for _ in range(1000)]
    run(tmp_path, spec(1000, 100), clients)
    assert [len(each) for each in contributors(tmp_path)] == [100] * ROUNDS
    assert 0 < sum(client.round < ROUNDS - 1 for client in clients) < 900


MOVES = ["step"] * 12 + ["join"] * 4 + ["leave", "repeat", "drift", "tamper", "restart"]


@settings(max_examples=250, phases=[Phase.generate])
@given(
    moves=st.lists(
        st.tuples(st.sampled_from(MOVES), st.integers(0, 4), st.booleans()),
        min_size=40,
        max_size=200,
    ),
    fault=st.sampled_from(
        sorted(set(FAULTS) - {"not finite", "is not finite", "it is not finite"})
    ),
    sampled=st.integers(2, 4),
    fewest=st.integers(2, 4),
    timeout=st.sampled_from([None, 1e-9]),
)
def test_any_order_of_joins_replies_and_failures_gives_a_true_ledger(
    moves, fault, sampled, fewest, timeout
):
    async def main(folder):
        clients, drifted = [Client() for _ in range(5)], set()

        async def start():
            policy = {"min_clients": fewest, "round_timeout": timeout}
            master = await stack.enter_async_context(running(spec(4, sampled), folder, **policy))
            for client in clients[:4]:
                client.join(master)
            return master

        async with AsyncExitStack() as stack:
            master = await start()
            for move, index, pause in moves:
                client = clients[index]
                if move in ("step", "tamper"):
                    client.step(FAULTS[fault] if move == "tamper" else None)
                elif move == "join" and not client.peer:
                    client.join(master)
                elif move == "leave":
                    client.leave()
                elif move == "repeat":
                    client.send(client.last_reply)
                elif move == "drift" and not drifted:
                    client.drift = 1 + index
                    drifted.add(index)
                elif move == "restart":
                    await stack.aclose()
                    clients[4].peer = None
                    master = await start()
                if pause:
                    await settle()
            for client in clients:
                if client.peer not in master.roster.connected.values():
                    client.leave()
                client.goodbye = None
            await finish(master, clients)
            master.folder.finish()

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
        for each in contributors(Path(folder)):
            assert min(fewest, sampled) <= len(each) <= sampled


def mutations(message):
    """A message's bytes with a few of them replaced, put in or taken out."""
    edit = st.tuples(st.integers(0, 2**16), st.integers(0, 2), st.binary(max_size=5))

    def edited(edits):
        data = bytearray(message)
        for place, removed, added in edits:
            start = place % (len(message) + 1)
            data[start : start + removed] = added
        return bytes(data)

    return st.lists(edit, min_size=1, max_size=3).map(edited)


@settings(max_examples=400)
@given(st.data(), st.integers(0, 3))
def test_fuzzed_messages_neither_crash_the_master_nor_enter_the_ledger_malformed(data, turn):
    class Fuzzed(Client):
        sent = 0

        def send(self, message):
            if self.sent == turn:
                with suppress(DecodeError):
                    message = Up.FromString(data.draw(mutations(message.SerializeToString())))
            self.sent += 1
            super().send(message)

    async def main(folder):
        async with running(spec(fingerprint="0" * 32), folder, min_clients=2) as master:
            if turn == 3:
                options = data.draw(mutations(b'{"seed": 365, "mu": 0.001}')).decode("latin-1")
                peer = master.roster.connect(Identity())
                master.inbox.receive(peer, Up(hello=Hello(options=options)))
                master.inbox.receive(
                    peer, Up(ready=Ready(round=data.draw(st.integers(0, 2**32 - 1))))
                )
                master.roster.disconnect(peer)
            await finish(master, [Fuzzed(), Client(), Client()])
            return list(master.folder.ledger.entries(ROUNDS))

    with tempfile.TemporaryDirectory() as folder:
        slopes = [slopes_of(entry) for entry in asyncio.run(main(Path(folder)))]
    assert np.shape(slopes) == (ROUNDS, 2)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"aggregation": "trim", "num_byz": 2}, 5),
        ({"aggregation": "median"}, 3),
        ({"aggregation": "krum"}, 5),
        ({"aggregation_mode": "async", "commit_replies": 6}, 6),
    ],
)
@pytest.mark.parametrize("fewest", [None, 1])
def test_no_round_ends_with_fewer_answers_than_its_rule_needs(tmp_path, options, needed, fewest):
    async def main():
        waiting = {"round_timeout": 1e-9, "min_clients": fewest}
        async with running(spec(7, 7, **options), tmp_path, **waiting) as master:
            clients = [Client().join(master) for _ in range(7)]
            for client in clients:
                client.step()  # it is ready, and then some fall silent
            with pytest.raises(AssertionError, match="stuck"):
                await finish(master, clients[: needed - 1])
            assert master.folder.ledger.rounds == 0
            await finish(master, clients[:needed])

    asyncio.run(main())
    assert [len(line["clients"]) for line in lines(tmp_path, "round")] == [needed] * ROUNDS


def test_too_few_finite_replies_for_the_rule_stop_the_run(tmp_path):
    with pytest.raises(RunError, match="has 2 of the 3 replies that it needs, as client 0 sent"):
        run(tmp_path, spec(3, 3, aggregation="median"), [Tampering(not_finite), Client(), Client()])


class Rationed(Client):
    """As a private client, which answers a little more often than it expects to be sampled."""

    left = 115

    def _answer(self, instruction):
        reply = super()._answer(instruction)
        for own in (own for own in reply.measurements if own.rows):
            self.left -= 1
            if self.left < 0:
                own.CopyFrom(Measurement(client_id=own.client_id, outcome=Measurement.BUDGET_SPENT))
        return reply


def test_a_private_run_that_loses_a_client_finishes_within_the_others_budgets(tmp_path):
    async def main():
        options = spec(iterations=150, dp_epsilon=1)
        async with running(options, tmp_path) as master:
            lost, *others = [Rationed().join(master) for _ in range(3)]
            for client in (lost, *others):
                client.step()
            await settle()
            lost.leave()
            await finish(master, others)
            return min(client.left for client in others)

    assert asyncio.run(main()) >= 0
    assert len(lines(tmp_path, "round")) == 150


def test_a_run_whose_clients_have_spent_their_budgets_stops_and_says_so(tmp_path):
    with pytest.raises(RunError, match=r"round 116 .* has no privacy budget left"):
        run(tmp_path, spec(2, 2, iterations=150, dp_epsilon=1), [Rationed(), Rationed()])
