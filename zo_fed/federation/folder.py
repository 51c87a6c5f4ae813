"""The master's run folder. The ledger is the truth; the other files are views of it."""

import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zo_fed.config.options import Local, Spec
from zo_fed.config.sources import as_yaml, read_file
from zo_fed.errors import InputError, RunError
from zo_fed.federation.ledger import FILE_NAME, Ledger, Line
from zo_fed.protocol import Entry

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
TOTALS = ("train_seconds", "forward_passes", "bytes_up", "bytes_down")


class RunFolder:
    def __init__(self, path: Path, ledger: Ledger, given: Spec, local: Local) -> None:
        self.path, self.ledger = path, ledger
        # Until it has an entry, a folder is free for any run: a start that failed leaves no mark.
        self.spec = self._resumed(given) if ledger.rounds else given.resolved()
        data_dir = local.data_dir or (recorded_data_dir(path) if ledger.rounds else None)
        self.local = local.model_copy(update={"output_dir": path, "data_dir": data_dir})

    def begin(self, fingerprint: str) -> None:
        """Record the spec, now that a participant has shown that it can run it."""
        if not self.ledger.rounds:
            self.ledger.clear_scores()  # round 0 of an abandoned start
        self.settle(fingerprint=fingerprint)
        self._rewrite_metrics()
        (self.path / SUMMARY).unlink(missing_ok=True)

    def settle(self, **options: Any) -> None:
        """Store the spec, with options that the run has found out for itself."""
        self.spec = self.spec.model_copy(update=options)
        self.ledger.set_spec(self.spec)
        data = self.local.model_dump(mode="json", include={"data_dir"}, exclude_none=True)
        self._replace(
            CONFIG, [as_yaml(self.spec.model_dump(mode="json", exclude_none=True) | data)]
        )

    def add_round(self, entry: Entry, line: Line) -> None:
        self.ledger.append(entry, line)
        self._add_line(line)

    def add_score(self, line: Line) -> None:
        self.ledger.add_score(line)
        self._add_line(line)

    def totals(self, round: int) -> dict[str, Any]:
        """What the run had spent by the end of a round."""
        line = self.ledger.round_line(round)
        return {name: line.get(name, 0) for name in TOTALS}

    def finish(self) -> dict[str, Any]:
        rounds = self.ledger.rounds
        final = next((line for line in self.ledger.scores() if line["round"] == rounds), None)
        summary = {"rounds": rounds, **self.totals(rounds), "final_eval": final}
        self._rewrite_metrics()
        self._replace(SUMMARY, [json.dumps(summary, indent=2), "\n"])
        return summary

    def _resumed(self, given: Spec) -> Spec:
        stored, changes = self.ledger.spec(), given.given()
        if conflict := stored.conflict(changes, free=("iterations",)):
            raise InputError(f"{self.path} holds another run: {conflict}")
        spec = stored.model_copy(update=changes)
        if spec.iterations < self.ledger.rounds:
            raise InputError(
                f"--iterations is {spec.iterations}, but {self.path} already holds "
                f"{self.ledger.rounds} rounds"
            )
        return spec

    def _rewrite_metrics(self) -> None:
        self._replace(METRICS, (f"{line}\n" for line in self.ledger.lines()))

    def _add_line(self, line: Line) -> None:
        with _writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(f"{json.dumps(line)}\n")

    def _replace(self, name: str, text: Iterable[str]) -> None:
        partial = self.path / f".{name}.partial"
        with _writing(self.path / name):
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(text)
            partial.replace(self.path / name)


@contextmanager
def open_run(given: Spec, local: Local) -> Iterator[RunFolder]:
    """Create or resume the run folder, for this master alone."""
    if local.output_dir is None or not (local.output_dir / FILE_NAME).exists():
        given.resolved()  # refuses bad options before anything is created
    try:
        path = local.output_dir or _new_folder()
        if not (path / FILE_NAME).exists():
            for name in (CONFIG, METRICS, SUMMARY):
                if (path / name).exists():
                    raise InputError(f"--output-dir: {path} is not a run, yet has a {name}")
        (path / "logs").mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"--output-dir: another master is using {path}") from None
    except OSError as error:
        raise InputError(f"--output-dir: cannot write {error.filename}: {error.strerror}") from None
    with lock, Ledger(path, create=True) as ledger:
        yield RunFolder(path, ledger, given, local)


def recorded_data_dir(path: Path) -> Path | None:
    """Where the run in a folder read its data, unless that was the Hub."""
    found = read_file(path / CONFIG).get("data_dir") if (path / CONFIG).exists() else None
    return Path(found) if found else None


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).resolve()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
