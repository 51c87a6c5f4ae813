"""The master's run folder. The ledger is the truth; the other files are views of it."""

import fcntl
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from zo_fed.config.files import as_yaml, read_file
from zo_fed.config.local import Local
from zo_fed.config.plugins import plugin_pins
from zo_fed.config.spec import Given, Spec
from zo_fed.errors import Diverged, InputError
from zo_fed.methods.format1 import resumed_options
from zo_fed.methods.options import BUDGETS, rounds_for_budgets
from zo_fed.protocol import Entry
from zo_fed.protocol.encoding import family_of
from zo_fed.store.data_defaults import with_data_defaults
from zo_fed.store.files import replace
from zo_fed.store.ledger import FILE_NAME, TOTALS, Ledger, Line
from zo_fed.store.pins import Pins, difference
from zo_fed.store.views import METRICS, Views

CONFIG, SUMMARY, SPLIT, DIVERGED = "config.yaml", "summary.json", "split.json", "diverged.txt"
_LOCK, _ADDRESS = ".lock", ".address"

# Of replicas, while the run lasts.
SNAPSHOTS = "snapshots"
# Such as a row of the confusion matrix.
_SHORT_LIST = re.compile(r"\[\n[\d,\s]+\]")


class RunFolder:
    """Nothing in it changes until `begin`, so a run that is refused leaves no mark."""

    def __init__(
        self, path: Path, ledger: Ledger, given: Given, local: Local, separate: bool
    ) -> None:
        self.path, self.ledger, self._begun = path, ledger, False
        self.keeps_data_dir = True  # unless the data are there only for this process
        self.stop_requested = False  # by a callback
        data_dir = local.data_dir
        if ledger.rounds:
            self.spec, stored = self._resumed(given, separate), ledger.fact("pins") or {}
            data_dir = data_dir or recorded_data_dir(path, self.spec.dataset)
        else:  # until it has an entry, a folder is free for any run
            if _is_baseline(ledger):
                given = self._after_baseline(given)
                data_dir = data_dir or recorded_data_dir(path, given.values["dataset"])
            self.spec, stored = with_data_defaults(given, data_dir).resolve(separate=separate), {}
        self.spec.check_with(local)
        own = plugin_pins(self.spec.values())
        if differs := difference(stored, own):
            raise InputError(f"{path} holds another run: {differs}")
        self.pins: dict[str, str] = own | stored
        if self.spec.fingerprint:
            self.pins["weights"] = self.spec.fingerprint
        if ledger.rounds and (reason := ledger.fact("diverged")):
            raise Diverged(reason)
        self.local = local.model_copy(update={"output_dir": path, "data_dir": data_dir})
        self.views = Views(path, ledger, local)
        # The evaluations since the best one.
        self._stale = self._count_stale() if ledger.rounds else 0

    def publish(self, local: Local) -> None:
        """Leave word of how to reach the master, for as long as it holds the folder."""
        reach = {"rpc_master_addr", "rpc_master_port", "insecure", "credentials"}
        replace(self.path / _ADDRESS, [local.model_dump_json(include=reach).encode()])

    def begin(self, pins: Pins) -> None:
        """A participant has shown that it can run the spec, and has added its pins to the run's."""
        if self._begun and pins.keys() <= self.pins.keys():
            return
        self.pins = {**pins, **self.pins}
        if not (self._begun or self.ledger.rounds):
            self.ledger.clear()
        self.spec = self.spec.model_copy(update={"fingerprint": self.pins["weights"]})
        self._store_spec()
        if not self._begun:
            self.views.open()
            for ending in (SUMMARY, DIVERGED):
                (self.path / ending).unlink(missing_ok=True)
        self._begun = True

    def change(self, **options: Any) -> None:
        """Set options that the run finds out for itself, such as its rate or its last round."""
        self.spec = self.spec.model_copy(update=options)
        if self._begun:
            self._store_spec()

    @property
    def is_out_of_patience(self) -> bool:
        return self.spec.patience is not None and self._stale >= self.spec.patience

    def add_round(self, entry: Entry, line: Line, state: dict[str, Any]) -> None:
        self.ledger.append(entry, line, state)
        self.views.add(line)

    def add_score(self, line: Line, headline: str, by_class: dict[str, Any]) -> None:
        if headline and not self.ledger.fact("headline"):
            self.ledger.set_facts(headline=headline)
        self.ledger.add_score(line)
        if by_class and self.ledger.best_round() == line["round"]:
            self.ledger.set_facts(by_class={"round": line["round"], **by_class})
        self._stale = self._count_stale()
        self.views.add(line)

    def totals(self, round: int) -> dict[str, Any]:
        """What the run had spent by the end of a round."""
        line = self.ledger.round_line(round)
        return {name: line.get(name, 0) for name in TOTALS}

    def finish(self) -> dict[str, Any]:
        rounds = self.ledger.rounds
        final = self.ledger.score_line(rounds)
        summary = {"rounds": rounds, **self.totals(rounds), "final_eval": final}
        summary["cut"] = self.ledger.round_line(rounds).get("cut", 0)
        if test := self.ledger.test_line():
            summary["test"] = test
        summary["best_eval"] = self.ledger.best_line()
        if self.is_out_of_patience:
            summary["stopped_early"] = True
        self.views.close()
        shutil.rmtree(self.path / SNAPSHOTS, ignore_errors=True)
        replace(
            self.path / SUMMARY,
            [f"{_SHORT_LIST.sub(_on_one_line, json.dumps(summary, indent=2))}\n".encode()],
        )
        return summary

    def mark_diverged(self, reason: str) -> None:
        self.ledger.set_facts(diverged=reason)
        replace(self.path / DIVERGED, [f"{reason}\n".encode()])
        (self.path / SUMMARY).unlink(missing_ok=True)

    def _store_spec(self) -> None:
        self.ledger.set_facts(spec=self.spec.values(), pins=self.pins)
        data = (
            self.local.model_dump(mode="json", include={"data_dir"}) if self.keeps_data_dir else {}
        )
        replace(self.path / CONFIG, [as_yaml(self.spec.values() | data).encode()])

    def _count_stale(self) -> int:
        if self.spec.patience is None:
            return 0
        best = self.ledger.best_round() or 0
        return sum(line["round"] > best for line in self.ledger.comparable_scores())

    def _after_baseline(self, given: Given) -> Given:
        """A run of no rounds may go on to train. No other run may take its place."""
        stored, free = self.ledger.spec(), ("iterations", *BUDGETS)
        if conflict := given.conflict(stored, free=free):
            raise InputError(f"{self.path} holds another run: {conflict}")
        return Given(stored | rounds_for_budgets(given.values) | dict(given.values), given.idle)

    def _resumed(self, given: Given, separate: bool) -> Spec:
        family = family_of(self.ledger.entry(self.ledger.rounds))
        try:
            stored = Spec.of(resumed_options(self.ledger.spec(), family))
        except ValidationError as error:
            name, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
            raise InputError(f"{self.path} cannot resume here: its {name}: {reason}") from None
        # A private run's noise is set for its number of rounds.
        free: tuple[str, ...] = () if stored.dp_epsilon else ("iterations", *BUDGETS)
        free += ("patience", "label")
        grown = stored.grown(max(stored.num_clients, given.values.get("num_clients", 0)))
        given, free = Given({**given.values, **grown}, given.idle), (*free, *grown)
        if conflict := given.conflict(stored.values(), free=free):
            raise InputError(f"{self.path} holds another run: {conflict}")
        changes = {name: given.values[name] for name in {*free, "large_model"} & {*given.values}}
        if any(changes[name] != getattr(stored, name) for name in changes.keys() & BUDGETS):
            changes = rounds_for_budgets(changes) | changes
        changes["template_date"] = stored.template_date or time.strftime("%Y-%m-%d")
        spec = Spec.of(stored.values() | changes)
        if spec.iterations < self.ledger.rounds:
            raise InputError(
                f"--iterations is {spec.iterations}, but {self.path} already holds "
                f"{self.ledger.rounds} rounds"
            )
        over = spec.iterations == self.ledger.rounds
        if separate and over and spec.large_model != stored.large_model:  # nobody would load it
            raise InputError(f"{self.path} holds a finished run of {stored.large_model}")
        return spec


@contextmanager
def open_run(given: Given, local: Local, *, separate: bool = False) -> Iterator[RunFolder]:
    """Create or resume the run folder, for this master alone."""
    try:
        if not (resumes := local.output_dir and (local.output_dir / FILE_NAME).exists()):
            # Before anything is created.
            with_data_defaults(given, local.data_dir).resolve(separate=separate).check_with(local)
        path = local.output_dir or _new_folder()
        for name in () if resumes else (CONFIG, METRICS, SUMMARY, SPLIT):
            if (path / name).exists():
                raise InputError(
                    f"--output-dir: {path} is not a run folder, and its {name} would be overwritten"
                )
        path.mkdir(0o700, parents=True, exist_ok=True)
        (path / "logs").mkdir(0o700, exist_ok=True)
        # The wait outlasts a look by `zo-fed status`.
        lock = FileLock(path / _LOCK, mode=0o600).acquire(timeout=0.3)
        (path / _ADDRESS).unlink(missing_ok=True)
    except Timeout:
        raise InputError(f"--output-dir: another master is using {path}") from None
    except OSError as error:
        raise InputError(f"--output-dir: cannot write {error.filename}: {error.strerror}") from None
    with lock, Ledger(path, create=True) as ledger:
        folder = RunFolder(path, ledger, given, local, separate)
        try:
            yield folder
        finally:
            folder.views.stop_tracker(finished=False)


def live_address(path: Path) -> dict[str, Any] | None:
    """The options that reach a folder's master: None without one, and empty for a simulation."""
    if not os.access(path / _LOCK, os.R_OK):
        return None
    try:
        with (path / _LOCK).open() as lock:  # only to read, as the folder may allow no more
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        address = path / _ADDRESS
        return dict(json.loads(address.read_bytes())) if address.exists() else {}
    return None


def recorded_data_dir(path: Path, dataset: str) -> Path | None:
    """Where the run in a folder read this task's data, unless that was the Hub."""
    recorded = read_file(path / CONFIG) if (path / CONFIG).exists() else {}
    found = recorded.get("data_dir")
    return Path(found) if found and recorded.get("dataset") == dataset else None


def _is_baseline(ledger: Ledger) -> bool:
    return ledger.last_scored() == 0 and (ledger.fact("spec") or {}).get("iterations") == 0


def _on_one_line(numbers: re.Match[str]) -> str:
    return json.dumps(json.loads(numbers[0]))


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).resolve()
