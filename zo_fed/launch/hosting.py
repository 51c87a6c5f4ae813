"""What surrounds a master however it is started: folder, log, progress, signals, last words."""

import asyncio
import logging
import shlex
import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from zo_fed.config.options import Local, Spec
from zo_fed.federation.folder import open_run
from zo_fed.federation.master import Master
from zo_fed.report.logs import log_file, logging_to
from zo_fed.report.progress import Progress, closing_words

log = logging.getLogger(__name__)


@contextmanager
def open_master(given: Spec, local: Local, *, lockstep: bool = False) -> Iterator[Master]:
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
            log.warning(
                "Stopped after round %d. To resume, run the same command with --output-dir=%s",
                ledger.rounds,
                shlex.quote(str(folder.path)),
            )
            raise
        log.info("%s", closing_words(folder.finish(), ledger.scores(), folder.path))


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Run an event loop in which SIGTERM, like Ctrl-C, cancels `main` and lets it clean up."""

    async def guarded() -> None:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await main

    try:
        asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
