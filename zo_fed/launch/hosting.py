"""What surrounds a master however it is started: folder, log, progress, last words."""

import asyncio
import logging
import resource
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from zo_fed.config.local import Local
from zo_fed.config.spec import Given, Spec
from zo_fed.errors import InputError
from zo_fed.launch.base_run import export_base
from zo_fed.master.master import Master
from zo_fed.report.logs import log_file, logging_to
from zo_fed.report.progress import Progress, closing_words
from zo_fed.store.folder import open_run
from zo_fed.tasks.options import generates

log = logging.getLogger(__name__)

_NO_GAIN = "the validation loss did not fall. Try another --lr, more rounds, or --round=best."
# How the participants come about.
Way = Literal["separate", "launched", "simulated"]


@contextmanager
def open_master(
    given: Given, local: Local, command: Sequence[str] | None, way: Way, *, quiet: bool = False
) -> Iterator[Master]:
    """`command` is what the user typed, if anything."""
    if local.dp_record and way != "separate":
        raise InputError("--dp-record is for `zo-fed client` with a --dp-epsilon of its own")
    _allow_many_files()
    with (
        open_run(given, local, separate=way == "separate") as folder,
        logging_to(log_file(folder.path, "master")),
    ):
        ledger = folder.ledger
        resuming = f", resuming after round {ledger.rounds}" if ledger.rounds else ""
        log.info("Run folder: %s%s", folder.path, resuming)
        export_base(folder)
        spec = folder.spec
        log.info("Task %s: %s", spec.dataset, _data_in_words(spec))
        if spec.label_column and generates(spec.values()) and not spec.reward:
            log.info(
                'The model learns to write the text of "%s". To classify by that column instead, '
                "add --answers=auto",
                spec.label_column,
            )
        rate = "to be calibrated" if spec.lr is None else f"{spec.lr:g}"
        count = spec.new_method().num_directions(1)
        directions = f", {count} directions" if count else ""
        log.info("Method %s%s, learning rate %s", spec.method, directions, rate)
        if spec.dp_epsilon:
            log.info(
                "Each example is private to epsilon %g at delta %g", spec.dp_epsilon, spec.dp_delta
            )
        if spec.secure_aggregation:
            log.info("Secure aggregation: the master sees only sums over 3 or more clients")
        if way == "simulated" and spec.aggregation_mode == "async":
            log.warning("In the simulation no client is ever late, so rounds are synchronous.")
        try:
            with Progress(ledger.rounds, spec.iterations, quiet=quiet) as progress:
                yield Master(
                    folder, progress, lockstep=way == "simulated", verifies=way != "separate"
                )
        except (KeyboardInterrupt, asyncio.CancelledError):
            again = [
                *(command or ()),
                *([] if local.output_dir else [f"--output-dir={folder.path}"]),
            ]
            how = shlex.join(again) if command else f"pass output_dir={str(folder.path)!r}"
            log.warning("Stopped after round %d. To resume: %s", ledger.rounds, how)
            raise
        summary, before = folder.finish(), ledger.score_line(0)
        log.info("%s", closing_words(summary, before, ledger.fact("headline"), folder.path))
        after = summary["final_eval"]
        same_rows = before and after and before.get("clients") == after.get("clients")
        if ledger.rounds and before and same_rows and after["loss"] >= before["loss"]:
            log.warning("%s: %s", folder.path.name, _NO_GAIN)


def _data_in_words(spec: Spec) -> str:
    if spec.data_mode == "own":
        return "each client trains on all of its own data (--data-mode=own)"
    how = "evenly" if spec.iid else f"by label, with Dirichlet alpha {spec.dirichlet_alpha:g}"
    how = f"by the column {spec.split_column}" if spec.split_column else how
    return f"the clients split one common data set {how} (--data-mode=common)"


def _allow_many_files() -> None:
    """Each stream and each privacy record takes one, and the usual limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**64, 2**16)), hard))
