"""`zo-fed score`: a round's scores, on the run's validation data or on others."""

from pathlib import Path

from zo_fed.checkpoints.replay import Round, replay
from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.errors import InputError
from zo_fed.participant.evaluator import score
from zo_fed.report.waits import downloading, waiting
from zo_fed.store.folder import recorded_data_dir
from zo_fed.store.ledger import Ledger, Line, score_line
from zo_fed.store.pins import VALIDATION_DATA, difference
from zo_fed.tasks.data import Data
from zo_fed.tasks.options import DataOptions
from zo_fed.tasks.splits import validation_batches


def score_checkpoint(run: Path, round: Round, given: Given, local: Local) -> Line:
    replica = replay(run, round, given.values, local)
    with Ledger(run) as ledger:
        pins, stored = ledger.fact("pins") or {}, ledger.spec()
    # With the options that divided the data, since those decide which rows were held out.
    spec = DataOptions.model_construct(**stored | replica.spec.model_dump())
    with waiting("Loading the data", downloading):
        folder = local.data_dir or recorded_data_dir(run, spec.dataset)
        split = Data(spec, folder, replica.learner.tokenizer, replica.learner.kind).validation
        batches = list(validation_batches(spec, split))
    # These choose what is read. Without any, the scores must be comparable with the run's own.
    chosen = given.values.keys() & {"dataset", "prompt", "answers", "labels", "label_column"}
    differs = difference(pins, {VALIDATION_DATA: split.digest})
    if differs and not (local.data_dir or chosen):
        raise InputError(differs)
    return score_line(replica.round, score(replica, batches))
