"""`zo-fed client` and `zo-fed eval`."""

import logging
from contextlib import ExitStack

from zo_fed.config.options import Local, Spec
from zo_fed.engine.team import joining_team
from zo_fed.federation.participant import Participant
from zo_fed.report.logs import keep_off_screen, log_file, logging_to
from zo_fed.rpc.channel import take_part
from zo_fed.rpc.settings import is_loopback

log = logging.getLogger(__name__)


def join(given: Spec, local: Local, *, evaluator: bool, launched: bool = False) -> None:
    if evaluator and not given.eval_iterations:
        log.info("With --eval-iterations=0 there is nothing to evaluate.")
        return
    with ExitStack() as stack:
        team = stack.enter_context(joining_team(local.device))
        if not team.leads:
            keep_off_screen("zo_fed")

        def open_log(role: str) -> None:
            if local.output_dir and team.leads:
                stack.enter_context(logging_to(log_file(local.output_dir, role)))

        participant = Participant(
            given,
            local,
            measures=not evaluator,
            scores=evaluator,
            shares_cores=launched or is_loopback(local.rpc_master_addr),
            on_first_welcome=open_log,
            team=team,
        )
        stack.callback(participant.close)
        if team.leads:
            take_part(participant)
        else:
            participant.assist()
