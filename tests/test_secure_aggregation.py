"""What the master receives, what clients refuse, and that no fault allows a subtraction."""

import asyncio
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import zo_fed
from tests import scripted
from tests.commands import call, lines, losses
from tests.roles import FIRED, Fault, kill, sleep
from tests.specs import given_of, replayed, slopes_of, stored_entries
from zo_fed.config.local import Local
from zo_fed.errors import RunError
from zo_fed.participant.secure_client import SecureClient, SecureClients
from zo_fed.protocol import Instruction, Measurement, Row
from zo_fed.rpc.credentials import find_credentials
from zo_fed.rpc.provision import provision
from zo_fed.stages import label_union

OWN = ["--device=cpu", "--threads=1"]


class Masking(scripted.Client):
    """`sent` is all that it tells the master. With another `state`, it has other weights."""

    def __init__(self, id, state=b""):
        super().__init__(pinned_id=id)
        self.id, self.state, self.sent = id, state, []

    def send(self, message):
        if message.HasField("ready"):
            own, run = find_credentials(Local(), ""), self.master.folder.ledger.run
            self.secure = SecureClients(own, run, [self.id], Path("cohorts"))
            message.ready.keys.append(self.secure.by_id[self.id].signed_key)
        self.sent += message.reply.measurements
        super().send(message)

    def _answer(self, asked):
        reply = super()._answer(asked)
        if asked.kind == Instruction.MASK:
            reply.measurements[0].CopyFrom(self.secure.mask(asked)[0])
        elif asked.kind == Instruction.MEASURE:
            own = reply.measurements[0]
            own.CopyFrom(self.secure.by_id[self.id].withhold(own, asked, 1, self.state, 100))
        return reply


def run_scripted(clients, rounds):
    options = {"num_pert": 2, "iterations": rounds, "eval_iterations": 0, "lr": 0.1}
    spec = given_of(num_clients=len(clients), secure_aggregation=True, **options)

    async def main():
        async with scripted.running(spec, Path("run")) as master:
            await scripted.finish(master, clients)

    asyncio.run(main())


def test_of_a_hundred_clients_the_master_gets_uniform_bytes_and_the_right_mean():
    run_scripted(clients := [Masking(id) for id in range(100)], rounds=3)
    for entry in stored_entries("run"):
        expected = np.mean([scripted.true_slopes(id, entry.round) for id in range(100)], axis=0)
        assert slopes_of(entry) == pytest.approx(expected)
    sent = [own for client in clients for own in client.sent if own.outcome == own.MEASURED]
    masked = np.array([np.frombuffer(own.masked, np.uint8) for own in sent if own.masked])
    assert len(masked) == 300
    assert not any(own.rows for own in sent)
    for bytes_of_one_place in masked.reshape(-1, 8).T:  # unmasked, most would be 0
        assert chisquare(np.bincount(bytes_of_one_place, minlength=256)).pvalue > 1e-8
    assert len({own.tobytes() for own in masked.reshape(-1, 8)}) == masked.size // 8


def test_masks_do_not_cancel_if_the_master_gave_one_client_other_weights():
    with pytest.raises(RunError, match="do not cancel"):
        run_scripted([Masking(0), Masking(1), Masking(2, b"other")], rounds=1)
    assert not lines("run", "round")


@pytest.fixture
def keys():
    for folder in ("keys", "others"):
        provision(Path(folder), [f"client-{id}" for id in range(4)])
    return lambda id, folder="keys": find_credentials(Local(credentials=folder), f"client-{id}")


def signed(own, id, run=7):
    return SecureClient(own, run, id, Path("elsewhere", str(id))).signed_key


def masked(clients, ids, cohort_keys, number=1, round=5):
    own = Measurement(rows=[Row(values=[1, 2])])
    said = clients.by_id[0].withhold(own, Instruction(base_round=round), 1, b"", 4)
    assert said == Measurement()
    cohort = Instruction.Cohort(client_ids=ids, keys=cohort_keys, number=number)
    return clients.mask(Instruction(kind=Instruction.MASK, client_ids=[0], cohort=cohort))[0]


def test_a_client_trusts_the_master_with_no_rule(keys):
    good = [signed(keys(id), id) for id in range(3)]
    swapped = signed(keys(2), 2)
    swapped.key = good[1].key
    for ids, cohort_keys, message in [
        ([0, 1], good, "at least 2 others"),
        ([0, 1, 1], good, "at least 2 others"),
        ([1, 2, 3], good, "at least 2 others"),
        ([0, 1, 3], good, "has not passed on the key of client 3"),
        ([0, 1, 2], [*good[:2], swapped], "client 2 has not signed"),
        ([0, 1, 2], [*good[:2], signed(keys(1), 2)], "client 2 has not signed"),
        ([0, 1, 2], [*good[:2], signed(keys(2, "others"), 2)], "client 2 has not signed"),
        ([0, 1, 2], [*good[:2], signed(keys(2), 2, run=8)], "client 2 has not signed"),
    ]:
        with pytest.raises(RunError, match=message):
            masked(SecureClients(keys(0), 7, [0], Path("records")), ids, cohort_keys)
    clients = SecureClients(keys(0), 7, [0], Path("records"))
    first = masked(clients, [0, 1, 2], good)
    assert masked(clients, [0, 1, 2], [], number=2).masked not in (first.masked, b"")
    with pytest.raises(RunError, match="out of turn"):
        masked(clients, [0, 1, 2], [], number=2)


def test_a_report_goes_into_one_sum_alone_even_after_a_restart(keys):
    every = [signed(keys(id), id) for id in range(4)]

    def restarted(ids, round):
        clients = SecureClients(keys(0), 7, [0], Path("records"))
        return masked(clients, ids, every, round=round).outcome

    assert restarted([0, 1, 2, 3], 5) == restarted([0, 1, 2, 3], 5) == Measurement.MEASURED
    assert restarted([0, 1, 2], 5) == Measurement.OTHER_COHORT
    assert restarted([0, 1, 2], 6) == Measurement.MEASURED
    assert restarted([0, 1, 2], 5) == Measurement.OTHER_COHORT


LABEL = st.text(st.characters(categories=["L", "N", "P"]), min_size=1, max_size=25)


@given(st.lists(st.sets(LABEL, max_size=60), min_size=1, max_size=4))
def test_the_sum_of_label_tables_gives_their_union(sites):
    total = sum(label_union.as_table(site) for site in [*sites, *sites[:1]])
    assert sorted(label_union.union_of(total)) == sorted(set().union(*sites))


def test_the_most_labels_of_the_most_clients_fit_a_sum():
    labels = [f"{n:\xff>50}"[-50:] for n in range(256)]
    assert sorted(label_union.union_of(1000 * label_union.as_table(labels))) == sorted(labels)


@pytest.mark.parametrize(
    "options", [{"num_pert": 3, "local_update_steps": 2}, {"method": "fast", "probed_layers": 2}]
)
def test_losses_equal_a_plain_runs(tiny, options):
    run = {"large_model": tiny, "dataset": "demo", "iterations": 4, "dirichlet_alpha": 0.5}
    run |= {"num_sample_clients": 3, "eval_on": "clients", "quiet": True} | options
    plain = zo_fed.simulate(**run)
    secure = zo_fed.simulate(secure_aggregation=True, **run)
    assert losses(secure.folder) == pytest.approx(losses(plain.folder), abs=2e-4)
    assert losses(plain.folder)[-1] != pytest.approx(losses(plain.folder)[-2], abs=2e-3)
    for name in ("accuracy", "examples", "forward_passes"):
        assert secure.evaluations[0][name] == pytest.approx(plain.evaluations[0][name])
    assert secure.summary["forward_passes"] == pytest.approx(plain.summary["forward_passes"], abs=2)
    assert not secure.summary["best_eval"].keys() & {"sites", "classes", "confusion"}


def watch_masks(fault=None):
    """In a client: note each cohort that it masks for, with a fault before round 3's."""
    mask = SecureClients.mask

    def noting(clients, asked):
        nonlocal fault
        if fault and asked.base_round == 2:
            action, fault = fault, None
            print(FIRED, flush=True)
            action(None)
        [own] = mask(clients, asked)
        with Path("masks.jsonl").open("a") as file:
            cohort = list(asked.cohort.client_ids)
            file.write(
                f"{json.dumps([own.client_id, asked.base_round, cohort])}\n" * bool(own.masked)
            )
        return [own]

    SecureClients.mask = noting


@pytest.mark.parametrize(
    ("when", "skipped"), [("measuring", []), ("masking", [3]), ("late", [3]), ("master", [])]
)
def test_a_fault_in_any_phase_costs_a_retry_at_most(roles, flags, when, skipped):
    run = [*flags, "--secure-aggregation", "--num-clients=4", "--iterations=5", "--output-dir=run"]
    run += ["--eval-iterations=0", "--join-wait=1"]
    run += {"late": ["--round-timeout=2"], "master": []}.get(when, ["--min-clients=3"])
    master = roles.start("master", *run, fault=Fault(3, kill) if when == "master" else None)
    fault = {"masking": kill, "late": partial(sleep, 3)}.get(when)
    faulty = roles.start(
        "client",
        *OWN,
        fault=Fault(3, kill) if when == "measuring" else None,
        prepare=partial(watch_masks, fault),
    )
    faulty.says("Ready")
    others = [roles.start("client", *OWN, prepare=watch_masks) for _ in range(3)]
    (master if when == "master" else faulty).says(FIRED)
    if when == "master":
        master.finish(-9)
        master = roles.start("master", *run, "--join-wait=20")
    for role in (master, *others):
        role.finish()

    rounds = lines("run", "round")
    assert [line["round"] for line in rounds if not line["clients"]] == skipped
    assert [len(line["clients"]) for line in rounds[:2]] == [4, 4]
    cohorts = defaultdict(set)
    for id, round, cohort in map(json.loads, Path("masks.jsonl").read_text().splitlines()):
        cohorts[id, round].add(tuple(cohort))
    assert {len(own) for own in cohorts.values()} == {1}
    weights, expected = others[0].replica()[1], replayed("run").weights.exact
    assert all(weights[name].allclose(expected[name], atol=1e-6) for name in expected)


def test_a_client_that_insists_joins_no_plain_run(roles, flags):
    roles.start("master", *flags)
    assert "--secure-aggregation is True here" in roles.start(
        "client", "--secure-aggregation"
    ).finish(2)


@pytest.mark.parametrize(
    "option",
    [
        *("--num-sample-clients=2", "--aggregation=median", "--compression=sign", "--insecure"),
        *("--aggregation-mode=async", "--method=fedkseed", "--method=ferret", "--method=fedavg"),
    ],
)
def test_what_needs_single_reports_is_refused(option, capsys):
    assert call("simulate", "--secure-aggregation", option) == 2
    assert "--secure-aggregation" in capsys.readouterr().err
