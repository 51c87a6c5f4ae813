import re
import sqlite3
from contextlib import closing
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.commands import call, lines
from zo_fed.config.options import Local, Spec
from zo_fed.errors import RunError
from zo_fed.federation.participant import Participant
from zo_fed.protocol import Down, Entry, Instruction, Step, Welcome
from zo_fed.zo.privacy import LARGEST_LOSS, Mechanism

ANY = st.floats(-1e30, 1e30) | st.sampled_from([np.nan, np.inf, -np.inf])


def released(noise, losses, slopes, clip=2.0):
    """In units of one example's greatest effect, as the accountant assumes them."""
    loss, means = Mechanism(1, noise).release(losses, slopes, clip, 10)
    bound = clip * len(slopes) ** 0.5
    return 10 * np.append(means, loss * 0.25 * bound / LARGEST_LOSS) / (bound * np.hypot(1, 0.25))


@given(arrays(float, (4, 3), elements=ANY))
def test_no_example_moves_the_release_by_more_than_the_accountant_assumes(values):
    with_it, without = (released(0, values[0, at:], values[1:, at:]) for at in (0, 1))
    assert np.linalg.norm(with_it - without) <= 1 + 1e-9


def test_small_slopes_pass_unchanged_and_the_noise_and_sampling_are_as_stated():
    loss, slopes = Mechanism(1, 0).release(
        np.array([1.0, 2]), np.array([[1.0, 0.5], [0, -1]]), 2, 2
    )
    assert [loss, *slopes] == pytest.approx([1.5, 0.75, -0.5])
    noise = np.array([released(3, np.zeros(0), np.zeros((2, 0))) for _ in range(4000)])
    assert np.cov(noise.T) == pytest.approx(9 * np.eye(3), abs=1.3)
    sizes = [len(Mechanism(0.1, 1).sample(200)) for _ in range(4000)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((20, 18), rel=0.15)


def test_epsilon_is_the_accountants_for_the_steps_really_taken(flags, capsys, monkeypatch):
    sampled, sample = [], Mechanism.sample
    monkeypatch.setattr(Mechanism, "sample", lambda *call: sampled.append(call) or sample(*call))
    assert call("simulate", *flags, "--dp-epsilon=3", "--num-clients=2", "--output-dir=run") == 0
    [(mechanism, size)] = set(sampled)
    assert (mechanism.rate, size, len(sampled)) == (8 / 200, 200, 2 * 8 * 2)
    event = dp_accounting.PoissonSampledDpEvent(
        8 / 200, dp_accounting.GaussianDpEvent(mechanism.noise)
    )
    expected = dp_accounting.rdp.RdpAccountant().compose(event, 16).get_epsilon(1e-5)
    assert 2.97 < expected <= 3
    spent = re.findall(r"has spent epsilon (\S+)", capsys.readouterr().out)
    assert list(map(float, spent)) == pytest.approx([expected] * 2, abs=1e-3)
    assert not Path("run/split.json").exists()

    assert call("simulate", "--iterations=9", "--output-dir=run") == 2
    assert call("simulate", "--config=run/config.yaml", "--output-dir=again") == 0
    assert lines("again", "round")[0]["loss"] != lines("run", "round")[0]["loss"]


class Site:
    """A client before a master that may ask anything."""

    def __init__(self, tiny, own=None, run=1, **changes):
        Path("train.csv").write_text("text,label\n" + f"{'a good long film ' * 20},1\n" * 40)
        options = {"num_clients": 1, "iterations": 3, "num_pert": 2, "lr": 0.1, "dp_epsilon": 2}
        spec = Spec(large_model=tiny, train_batch_size=8, **options | changes).resolved()
        given = Spec(dp_epsilon=own) if own else Spec()
        self.participant = Participant(given, Local(data_dir=".", device="cpu"), True, False)
        welcome = Welcome(spec=spec.model_dump_json(), run=run)
        self.ready = self.participant.handle(Down(welcome=welcome)).ready

    def ask(self, round=0, slope=1, **more):
        held = self.participant.worker.replica.round
        entries = [Entry(round=r + 1, steps=[Step(slopes=[slope, 1])]) for r in range(held, round)]
        asked = Instruction(base_round=round, entries=entries, places=[0], directions=2, **more)
        return self.participant.handle(Down(instruction=asked)).reply.measurements[0]

    def close(self):
        self.participant.close()


def test_asked_again_it_sends_the_same_and_nothing_else_depends_on_its_data(tiny):
    with closing(Site(tiny)) as site:
        first = site.ask()
        assert site.ask() == first != site.ask(1)
        assert (first.forward_passes, first.cut) == (8 * 3, 0)
        assert [field.name for field, _ in site.ready.ListFields()] == ["fingerprint"]
        with pytest.raises(RunError, match="would not be private"):
            site.ask(1, kind=Instruction.CALIBRATE)
    with closing(Site(tiny)) as restarted:
        assert restarted.ask() == first
        restarted.ask(1, slope=2)  # other weights, so this is a third step
        with pytest.raises(RunError, match="has spent this run's privacy budget"):
            restarted.ask(2)


def test_a_clients_own_budget_holds_against_any_master_and_any_restart(tiny):
    for changes, message in [
        ({"dp_epsilon": None}, "the run is not private"),
        ({"dp_epsilon": 9}, "--dp-epsilon is 2.2 here, but 9 in the run"),
        ({"dp_delta": 0.1}, "--dp-delta is 1e-05 here, but 0.1 in the run"),
    ]:
        with pytest.raises(RunError, match=message):
            Site(tiny, 2.2, **changes)
    with closing(Site(tiny, 2.2)) as site:
        for round in range(3):
            site.ask(round)
        record = site.participant.worker.budgets[0].path
        with pytest.raises(RunError, match="another client is using the privacy record"):
            Site(tiny, 2.2)
    with pytest.raises(RunError, match=r"has spent epsilon (2|1\.99).*over its --dp-epsilon=2\.2"):
        Site(tiny, 2.2, run=2, seed=5)
    Site(tiny, 4, run=2, seed=5).close()
    with closing(sqlite3.connect(record)) as database:
        assert database.execute("SELECT steps FROM plans").fetchall() == [(3,)]
