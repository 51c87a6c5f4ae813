"""The master's run folder. The ledger is the truth; the other files are views of it."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zo_fed.config.options import Local, Spec
from zo_fed.config.sources import as_yaml, read_file
from zo_fed.errors import InputError
from zo_fed.federation.ledger import FILE_NAME, TOTALS, Ledger, Line
from zo_fed.federation.views import METRICS, Views, replace
from zo_fed.protocol import Entry

CONFIG, SUMMARY, SPLIT, DIVERGED = "config.yaml", "summary.json", "split.json", "diverged.txt"
_LOCK, _ADDRESS = ".lock", ".address"


class RunFolder:
    def __init__(
        self, path: Path, ledger: Ledger, given: Spec, local: Local, separate: bool
    ) -> None:
        self.path, self.ledger = path, ledger
        # Until it has an entry, a folder is free for any run: a start that failed leaves no mark.
        self.spec = self._resumed(given) if ledger.rounds else given.resolved(separate=separate)
        local.check(self.spec)
        data_dir = local.data_dir or (
            recorded_data_dir(path, self.spec.dataset) if ledger.rounds else None
        )
        self.local = local.model_copy(update={"output_dir": path, "data_dir": data_dir})
        self._views = Views(path, ledger, events=local.log_to_tensorboard)

    def publish(self, local: Local) -> None:
        """Leave word of how to reach the master, for as long as it holds the folder."""
        reach = {"rpc_master_addr", "rpc_master_port", "insecure", "credentials"}
        replace(self.path / _ADDRESS, [local.model_dump_json(include=reach).encode()])

    def begin(self, fingerprint: str) -> None:
        """Record the spec, now that a participant has shown that it can run it."""
        if not self.ledger.rounds:
            self.ledger.clear_scores()  # round 0 of an abandoned start
        self.settle(fingerprint=fingerprint)
        self._views.open()
        for ending in (SUMMARY, DIVERGED):
            (self.path / ending).unlink(missing_ok=True)

    def settle(self, **options: Any) -> None:
        """Store the spec, with options that the run has found out for itself."""
        self.spec = self.spec.model_copy(update=options)
        self.ledger.set_spec(self.spec)
        data = self.local.model_dump(mode="json", include={"data_dir"}, exclude_none=True)
        text = as_yaml(self.spec.model_dump(mode="json", exclude_none=True) | data)
        replace(self.path / CONFIG, [text.encode()])

    def add_round(self, entry: Entry, line: Line) -> None:
        self.ledger.append(entry, line)
        self._views.add(line)

    def add_score(self, line: Line) -> None:
        self.ledger.add_score(line)
        self._views.add(line)

    def totals(self, round: int) -> dict[str, Any]:
        """What the run had spent by the end of a round."""
        line = self.ledger.round_line(round)
        return {name: line.get(name, 0) for name in TOTALS}

    def finish(self) -> dict[str, Any]:
        rounds = self.ledger.rounds
        final = self.ledger.score_line(rounds)
        summary = {"rounds": rounds, **self.totals(rounds), "final_eval": final}
        summary["cut"] = self.ledger.round_line(rounds).get("cut", 0)
        self._views.close()
        replace(self.path / SUMMARY, [f"{json.dumps(summary, indent=2)}\n".encode()])
        return summary

    def _resumed(self, given: Spec) -> Spec:
        stored, changes = self.ledger.spec().resolved(), given.given()
        # A private run's noise is set for its number of rounds.
        if conflict := stored.conflict(changes, free=() if stored.dp_epsilon else ("iterations",)):
            raise InputError(f"{self.path} holds another run: {conflict}")
        spec = stored.model_copy(update=changes)
        if spec.iterations < self.ledger.rounds:
            raise InputError(
                f"--iterations is {spec.iterations}, but {self.path} already holds "
                f"{self.ledger.rounds} rounds"
            )
        return spec


@contextmanager
def open_run(given: Spec, local: Local, *, separate: bool = False) -> Iterator[RunFolder]:
    """Create or resume the run folder, for this master alone."""
    if local.output_dir is None or not (local.output_dir / FILE_NAME).exists():
        local.check(given.resolved())  # refuses bad options before anything is created
    try:
        path = local.output_dir or _new_folder()
        if not (path / FILE_NAME).exists():
            for name in (CONFIG, METRICS, SUMMARY, SPLIT):
                if (path / name).exists():
                    raise InputError(f"--output-dir: {path} is not a run, yet has a {name}")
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
        yield RunFolder(path, ledger, given, local, separate)


def live_address(path: Path) -> dict[str, Any] | None:
    """The options that reach a folder's master: None without one, and empty for a simulation."""
    try:
        if (path / _LOCK).exists():
            FileLock(path / _LOCK, mode=0o600).acquire(blocking=False).lock.release()
    except Timeout:
        return (
            dict(json.loads((path / _ADDRESS).read_bytes())) if (path / _ADDRESS).exists() else {}
        )
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from None
    return None


def recorded_data_dir(path: Path, dataset: str) -> Path | None:
    """Where the run in a folder read this task's data, unless that was the Hub."""
    recorded = read_file(path / CONFIG) if (path / CONFIG).exists() else {}
    found = recorded.get("data_dir")
    return Path(found) if found and recorded.get("dataset") == dataset else None


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).resolve()
