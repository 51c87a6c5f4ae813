"""A client's privacy budget, and the record of its replies that outlasts a restart."""

import logging
import math
import re
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zo_fed.config.local import Local
from zo_fed.config.section import flag, state_folder
from zo_fed.config.spec import Given, Spec
from zo_fed.errors import InputError, RunError
from zo_fed.participant.privacy_records import Use, content_key, digest, opening_index
from zo_fed.protocol import Measurement
from zo_fed.stages.options import PrivacyOptions
from zo_fed.stages.privacy import Mechanism, calibrated, epsilon
from zo_fed.tasks.folders import own_folder

log = logging.getLogger(__name__)

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS plans (plan TEXT PRIMARY KEY, rate REAL, noise REAL, steps INTEGER);
CREATE TABLE IF NOT EXISTS replies (plan TEXT, request TEXT, reply BLOB, UNIQUE (plan, request));
COMMIT;
"""


def check_own_budget(given: Given, spec: Spec) -> None:
    """A client that was given a budget joins no run that would spend more, whatever it is told."""
    if not (own := _own(given)).dp_epsilon:
        return
    if not spec.dp_epsilon:
        raise InputError(f"--dp-epsilon is {own.dp_epsilon:g} here, but the run is not private")
    for name in ("dp_epsilon", "dp_delta"):
        if (theirs := getattr(spec, name)) > (ours := getattr(own, name)):
            raise InputError(f"{flag(name)} is {ours:g} here, but {theirs:g} in the run")


def _own(given: Given) -> PrivacyOptions:
    return PrivacyOptions(**{n: v for n, v in given.values.items() if n.startswith("dp_")})


class Budget:
    """A plan is one client in one run. A client's own budget covers every plan on its data."""

    def __init__(
        self, spec: Spec, given: Given, local: Local, run: int, client_id: int, size: int
    ) -> None:
        assert spec.dp_epsilon
        self._spec, self._client_id = spec, client_id
        moving = dict.fromkeys(("fingerprint", "large_model", "template_date", "patience", "label"))
        own, options = _own(given), sorted((spec.values() | moving).items())
        self._plan = digest(run, client_id, options)
        self._delta = (own if own.dp_epsilon else spec).dp_delta
        self._allowed = _most_rounds(spec) * spec.local_update_steps
        rate = min(1.0, spec.train_batch_size / size)
        self.mechanism = calibrated(rate, self._allowed, spec.dp_epsilon, spec.dp_delta)
        self._elsewhere: list[Use] = []  # on the same data, in other records
        self.path = state_folder() / "privacy"
        with self._guard():
            if own.dp_epsilon:
                self._open_own_record(local, digest(run, options))
            else:
                folder = local.output_dir or state_folder()
                self._open(folder / f"privacy/client-{client_id}-{self._plan}.sqlite")

        limit = own.dp_epsilon or spec.dp_epsilon
        if (needed := epsilon([*self._at_most().values(), *self._elsewhere], self._delta)) > limit:
            spent = self.spent()
            self.close()
            raise InputError(
                f"this client has spent epsilon {spent:.3g}, and this run would take it to "
                f"{needed:.3g}, over its --dp-epsilon={limit:g}. Its records are listed in "
                f"{state_folder() / 'privacy'}"
            )
        log.info(
            "Client %d is private: sampling rate %.3g, noise %.4g, at most %d steps. Record: %s",
            *(client_id, self.mechanism.rate, self.mechanism.noise, self._allowed, self.path),
        )

    def _open_own_record(self, local: Local, run: str) -> None:
        """Open the record that has this plan, or a new one, and read the others of its data."""
        folder, common = local.data_dir, self._spec.data_mode != "own"
        if not common:
            folder = own_folder(self._spec.num_clients, folder, self._client_id, serves_all=False)
        content = content_key(folder)
        keys = [digest(folder), content] if content else [digest(folder)]
        split = digest(run, content) if common else None
        with opening_index() as index:
            known = index.from_release_0_1(folder)
            if folder and (number := re.fullmatch(r"client-(\d+)", folder.name)):
                known += index.from_release_0_1(folder.parent, int(number[1]))
            if local.dp_record:
                known.append(local.dp_record)
            uses = {record: index.uses(record) for record in index.link(keys, known)}
            new = (
                local.dp_record
                or index.folder / f"client-{self._client_id}-{digest(run, folder)}.db"
            )
            self._open(next((record for record in uses if self._plan in uses[record]), new))
            index.link(keys, [self.path])
            index.reserve(self.path, self._at_most(), self._plan, split)
            uses.pop(self.path, None)
            self._elsewhere = index.on_one_example(uses, split)

    def _open(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        self._db = sqlite3.connect(path, timeout=1)
        self.close = weakref.finalize(self, self._db.close)
        self._db.executescript(_SCHEMA)
        self._uses = {
            plan: (Mechanism(rate, noise), steps)
            for plan, rate, noise, steps in self._db.execute("SELECT * FROM plans")
        }
        self.mechanism, _ = self._uses.setdefault(self._plan, (self.mechanism, 0))

    def _at_most(self) -> dict[str, Use]:
        return self._uses | {self._plan: (self.mechanism, self._allowed)}

    def spent(self) -> float:
        return epsilon([*self._uses.values(), *self._elsewhere], self._delta)

    def report(self) -> None:
        log.info(
            "Client %d has spent epsilon %.4g at delta %g",
            self._client_id,
            self.spent(),
            self._delta,
        )

    def recall(self, request: str) -> Measurement | None:
        """The earlier reply to this request. Without one, None if a new one is allowed."""
        with self._guard():
            query = "SELECT reply FROM replies WHERE plan = ? AND request = ?"
            if found := self._db.execute(query, (self._plan, request)).fetchone():
                return Measurement.FromString(found[0])
        if self._uses[self._plan][1] + self._spec.local_update_steps > self._allowed:
            return Measurement(client_id=self._client_id, outcome=Measurement.BUDGET_SPENT)
        return None

    def record(self, request: str, measurement: Measurement) -> None:
        """Put a new reply on disk, before it is sent."""
        steps = self._uses[self._plan][1] + self._spec.local_update_steps
        with self._guard(), self._db:
            plan = self._plan, self.mechanism.rate, self.mechanism.noise, steps
            self._db.execute("INSERT OR REPLACE INTO plans VALUES (?, ?, ?, ?)", plan)
            reply = self._plan, request, measurement.SerializeToString()
            self._db.execute("INSERT INTO replies VALUES (?, ?, ?)", reply)
        self._uses[self._plan] = self.mechanism, steps

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise InputError(
                    f"another client is using the privacy record {self.path}; stop it first"
                ) from None
            raise RunError(f"cannot use the privacy record {self.path}: {error}") from None


def _most_rounds(spec: Spec) -> int:
    """That a client answers. It is sampled more often than this about once in a billion runs."""
    if spec.aggregation_mode == "async":
        return spec.iterations
    share = spec.num_sample_clients / spec.num_clients
    expected = spec.iterations * share
    return min(spec.iterations, math.ceil(expected + 6.5 * (expected * (1 - share)) ** 0.5 + 14))
