"""For --answers=auto: find the run's labels in its participants' data."""

import logging
from contextlib import suppress

from zo_fed.errors import InputError, printable
from zo_fed.master.collector import Answer
from zo_fed.master.peer import Stage
from zo_fed.master.questions import Questions
from zo_fed.master.roster import Roster
from zo_fed.master.secure_sum import LostCohort, OtherCohort
from zo_fed.protocol import Goodbye, Instruction
from zo_fed.protocol.replies import Refusal
from zo_fed.store.folder import RunFolder
from zo_fed.tasks.templates import LONGEST_LABEL_BYTES, MOST_LABELS, distinct_labels, join_labels

log = logging.getLogger(__name__)


async def find_labels(folder: RunFolder, roster: Roster, questions: Questions) -> None:
    """Ask the clients that are there. Afterwards every participant joins again, to load the task.

    If one of those clients is shut out meanwhile, the labels stay open.
    """
    if not (answers := await _of_clients(roster, questions, sorted(roster.present))):
        return
    found = [label for answer in answers for label in answer.measurement.labels]
    if folder.spec.has_evaluator:
        found += await _of_evaluator(roster, folder.local.eval_wait)
    labels = distinct_labels(printable(label) for label in found if label.strip())
    too_long = any(len(label.encode()) > LONGEST_LABEL_BYTES for label in labels)
    if not 2 <= len(labels) <= MOST_LABELS or too_long:
        raise InputError(
            f"--answers=auto needs 2 to {MOST_LABELS} short labels, and found {len(labels)}; "
            "check --label-column, or list the labels with --labels"
        )
    folder.change(labels=join_labels(labels))
    more = f" and {len(labels) - 10} more" if labels[10:] else ""
    log.info("Found %d labels: %s%s", len(labels), ", ".join(labels[:10]), more)
    for peer in [peer for peer in roster.peers if peer.stage > Stage.CONNECTED]:
        roster.refuse(peer, Refusal("the run has found its labels", Goodbye.REWIND))


async def _of_clients(roster: Roster, questions: Questions, ids: list[int]) -> list[Answer]:
    while True:
        await roster.until(lambda: all(map(roster.is_idle, {*ids} - roster.shut_out)))
        if roster.shut_out & {*ids}:
            return []
        try:
            with suppress(LostCohort):
                answers = await questions.ask_all(Instruction(kind=Instruction.LABELS), ids)
                if len(answers) == len(ids):
                    return answers
        except OtherCohort:
            raise InputError(
                "these clients have listed their labels for this run folder before, with other "
                "clients; choose a new --output-dir"
            ) from None


async def _of_evaluator(roster: Roster, seconds: float) -> list[str]:
    """Its rows may have a label that no client has."""

    def is_there() -> bool:
        peer = roster.connected.get(roster.evaluator_id)
        return peer is not None and peer.stage == Stage.PRESENT

    if not await roster.until(is_there, seconds):
        return []
    asked = Instruction(kind=Instruction.LABELS, client_ids=[roster.evaluator_id])
    reply = await roster.connected[roster.evaluator_id].ask(asked)
    return list(reply.measurements[0].labels) if reply else []
