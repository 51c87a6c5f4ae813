"""`zo-fed sweep`: simulate each run of a grid in turn, and report them together."""

import gc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from zo_fed.config.local import Local
from zo_fed.config.plugins import load_plugins
from zo_fed.config.spec import Given
from zo_fed.errors import Diverged, InputError, RunError, StorageError, require
from zo_fed.launch import hosting
from zo_fed.launch.report import report
from zo_fed.launch.simulation import simulate
from zo_fed.report.logs import keep_off_screen

log = logging.getLogger(__name__)


def sweep(runs: Mapping[str, tuple[Given, Local]], folder: Path, command: Sequence[str]) -> None:
    require("matplotlib", "plots", "A sweep's report")
    # Each run's log has it all.
    for talkative in (hosting.__name__, "zo_fed.master", "zo_fed.participant"):
        keep_off_screen(talkative, below=logging.WARNING)
    failed = 0
    for number, (name, (given, local)) in enumerate(runs.items(), 1):
        log.info("Run %d of %d: %s", number, len(runs), folder / name)
        try:
            load_plugins(local.plugin)  # another run's may have taken the same names
            own = local.model_copy(update={"output_dir": (folder / name).resolve()})
            simulate(given, own, command)
        except (InputError, StorageError):
            raise
        except RunError as error:
            log.warning("Going on without it: %s", error)
            if not isinstance(error, Diverged):
                failed += 1
        gc.collect()  # a model is full of cycles, and two may not fit
    log.info("")
    report([folder / name for name in runs], folder / "report")
    if failed:
        raise RunError(f"{failed} of {len(runs)} runs failed; the same command tries them again")
