"""`zo-fed score`: a round's scores, on the run's validation data or on others."""

from pathlib import Path

from zo_fed.checkpoints.replay import Round, data_of, replay
from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.errors import InputError
from zo_fed.participant.evaluator import score
from zo_fed.protocol.scores import by_class
from zo_fed.report.waits import downloading, waiting
from zo_fed.store.ledger import Ledger, Line, score_line
from zo_fed.store.pins import TEST_DATA, VALIDATION_DATA, difference
from zo_fed.tasks.splits import validation_batches


def score_checkpoint(
    run: Path,
    round: Round,
    given: Given,
    local: Local,
    *,
    test: bool = False,
    classes: bool = False,
) -> Line:
    replica = replay(run, round, given.values, local)
    with Ledger(run) as ledger:
        pins = ledger.fact("pins") or {}
    with waiting("Loading the data", downloading):
        data = data_of(run, replica, local.data_dir)
        if (split := data.test if test else data.validation) is None:
            raise InputError("--test: these data have no test split with labels")
        batches = list(validation_batches(replica.spec, split))
    # These choose what is read. Without any, the scores must be comparable with the run's own.
    chosen = given.values.keys() & {"dataset", "prompt", "answers", "labels", "label_column"}
    differs = difference(pins, {TEST_DATA if test else VALIDATION_DATA: split.digest})
    if differs and not (local.data_dir or chosen):
        raise InputError(differs)
    found = score(replica, batches)
    return score_line(replica.round, found) | (by_class(found) if classes else {})
