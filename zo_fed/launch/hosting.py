"""What surrounds a master however it is started: folder, log, progress, last words."""

import asyncio
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zo_fed.config.options import Local, Spec
from zo_fed.federation.folder import open_run
from zo_fed.federation.master import Master
from zo_fed.report.logs import log_file, logging_to
from zo_fed.report.progress import Progress, closing_words

log = logging.getLogger(__name__)


@contextmanager
def open_master(
    given: Spec, local: Local, command: Sequence[str], *, lockstep: bool = False
) -> Iterator[Master]:
    """`command` is what the user typed."""
    with open_run(given, local) as folder, logging_to(log_file(folder.path, "master")):
        ledger = folder.ledger
        resuming = f", resuming after round {ledger.rounds}" if ledger.rounds else ""
        log.info("Run folder: %s%s", folder.path, resuming)
        spec = folder.spec
        rate = "to be calibrated" if spec.lr is None else f"{spec.lr:g}"
        log.info("Method %s, %d directions, learning rate %s", spec.method, spec.num_pert, rate)
        try:
            with Progress(ledger.rounds, spec.iterations) as progress:
                yield Master(folder, progress, lockstep=lockstep)
        except (KeyboardInterrupt, asyncio.CancelledError):
            again = [*command, f"--output-dir={folder.path}"] if not local.output_dir else command
            log.warning("Stopped after round %d. To resume: %s", ledger.rounds, shlex.join(again))
            raise
        log.info("%s", closing_words(folder.finish(), ledger.score_line(0), folder.path))
