"""`zo-fed client` and `zo-fed eval`."""

import logging
from contextlib import ExitStack

from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.engine.process_group import joining_process_group
from zo_fed.errors import InputError
from zo_fed.participant.session import Participant
from zo_fed.report.logs import keep_off_screen, log_file, logging_to
from zo_fed.rpc.channel import take_part
from zo_fed.rpc.settings import is_loopback

log = logging.getLogger(__name__)


def join(given: Given, local: Local, *, evaluator: bool, ids: range | None = None) -> None:
    """`ids` are those of a process that `zo-fed run` started. With several, it may do both jobs."""
    launched = ids is not None
    if evaluator and (
        given.values.get("eval_iterations") == 0 or given.values.get("eval_on") == "clients"
    ):
        log.info("With --eval-iterations=0 or --eval-on=clients, a run needs no evaluator.")
        return
    if local.dp_record and not evaluator and "dp_epsilon" not in given.values:
        raise InputError("--dp-record would have no effect without this client's own --dp-epsilon")
    with ExitStack() as stack:
        group = stack.enter_context(joining_process_group(local.device))
        if not group.leads:
            keep_off_screen("zo_fed")

        def open_log(role: str) -> None:
            if local.output_dir and group.leads:
                stack.enter_context(logging_to(log_file(local.output_dir, role)))

        participant = Participant(
            given,
            local,
            measures=not evaluator or len(ids or ()) > 1,
            scores=evaluator,
            shares_cores=launched or is_loopback(local.rpc_master_addr),
            shares_data_dir=launched,
            on_first_welcome=open_log,
            ids=ids or (),
            group=group,
        )
        stack.callback(participant.close)
        if group.leads:
            take_part(participant)
        else:
            participant.assist()
