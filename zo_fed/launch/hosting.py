"""What surrounds a master however it is started: folder, log, progress, last words."""

import asyncio
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from zo_fed.config.options import Local, Spec
from zo_fed.federation.folder import open_run
from zo_fed.federation.master import Master
from zo_fed.report.logs import log_file, logging_to
from zo_fed.report.progress import Progress, closing_words

log = logging.getLogger(__name__)

# How the participants come about.
Way = Literal["separate", "launched", "simulated"]


@contextmanager
def open_master(
    given: Spec, local: Local, command: Sequence[str] | None, way: Way, *, quiet: bool = False
) -> Iterator[Master]:
    """`command` is what the user typed, if anything."""
    with (
        open_run(given, local, separate=way == "separate") as folder,
        logging_to(log_file(folder.path, "master")),
    ):
        ledger = folder.ledger
        resuming = f", resuming after round {ledger.rounds}" if ledger.rounds else ""
        log.info("Run folder: %s%s", folder.path, resuming)
        spec = folder.spec
        log.info("Task %s: %s", spec.dataset, _data_in_words(spec))
        rate = "to be calibrated" if spec.lr is None else f"{spec.lr:g}"
        log.info("Method %s, %d directions, learning rate %s", spec.method, spec.num_pert, rate)
        try:
            with Progress(ledger.rounds, spec.iterations, quiet=quiet) as progress:
                yield Master(folder, progress, lockstep=way == "simulated")
        except (KeyboardInterrupt, asyncio.CancelledError):
            again = [*(command or ()), *[f"--output-dir={folder.path}"] * (not local.output_dir)]
            how = shlex.join(again) if command else f"pass output_dir={str(folder.path)!r}"
            log.warning("Stopped after round %d. To resume: %s", ledger.rounds, how)
            raise
        log.info("%s", closing_words(folder.finish(), ledger.score_line(0), folder.path))


def _data_in_words(spec: Spec) -> str:
    if spec.data_mode == "own":
        return "each client trains on all of its own data (--data-mode=own)"
    how = "evenly" if spec.iid else f"by label, with Dirichlet alpha {spec.dirichlet_alpha:g}"
    how = f"by the column {spec.split_column}" if spec.split_column else how
    return f"the clients split one common data set {how} (--data-mode=common)"
