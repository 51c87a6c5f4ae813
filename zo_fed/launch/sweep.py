"""`zo-fed sweep`: simulate each run of a grid in turn, and report them together."""

import gc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from zo_fed.config.options import Local, Spec
from zo_fed.errors import Diverged, InputError, RunError, StorageError
from zo_fed.federation.folder import DIVERGED, open_run
from zo_fed.launch import hosting
from zo_fed.launch.report import report
from zo_fed.launch.simulation import simulate
from zo_fed.report.logs import keep_off_screen

log = logging.getLogger(__name__)


def sweep(runs: Mapping[str, tuple[Spec, Local]], folder: Path, command: Sequence[str]) -> None:
    for talkative in (hosting.__name__, "zo_fed.federation"):  # each run's log has it all
        keep_off_screen(talkative, below=logging.WARNING)
    failed = 0
    for number, (name, (spec, local)) in enumerate(runs.items(), 1):
        log.info("Run %d of %d: %s", number, len(runs), folder / name)
        try:
            _run(spec, local.model_copy(update={"output_dir": (folder / name).resolve()}), command)
        except (InputError, StorageError):
            raise
        except RunError as error:
            log.warning("Going on without it: %s", error)
            failed += not isinstance(error, Diverged)
        gc.collect()  # a model is full of cycles, and two may not fit
    log.info("")
    report([folder / name for name in runs], folder / "report")
    if failed:
        raise RunError(f"{failed} of {len(runs)} runs failed; the same command tries them again")


def _run(spec: Spec, local: Local, command: Sequence[str]) -> None:
    assert local.output_dir
    if (local.output_dir / DIVERGED).exists():
        with open_run(spec, local) as run:  # which refuses other options than it diverged with
            if run.ledger.rounds:
                raise Diverged((local.output_dir / DIVERGED).read_text().strip())
    simulate(spec, local, command)
