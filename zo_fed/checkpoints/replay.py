"""Rebuild a round's replica from a run folder, and check it against what the run recorded."""

import math
from pathlib import Path
from typing import Literal

from zo_fed.checkpoints.base_module import stored_task
from zo_fed.config.local import Local
from zo_fed.config.plugins import plugin_pins
from zo_fed.config.section import Values
from zo_fed.config.spec import Given, ReplaySpec, Spec
from zo_fed.engine.hardware import choose_hardware
from zo_fed.errors import InputError, RunError
from zo_fed.participant.client import Workspace
from zo_fed.participant.replica import Replica
from zo_fed.participant.weight_averaging import WeightAveraging, kept_weights, load_weights
from zo_fed.protocol.encoding import family_of
from zo_fed.report.waits import downloading, waiting
from zo_fed.store.folder import recorded_data_dir
from zo_fed.store.ledger import Ledger
from zo_fed.store.pins import TRAINING_DATA, difference
from zo_fed.tasks.data import Data
from zo_fed.tasks.options import DataOptions, TaskOptions
from zo_fed.tasks.shares import Shares
from zo_fed.zo import sketches

Round = int | Literal["best"] | None  # None is the last, or with --patience the best

# Rounding takes two replays far less apart than this share of what the run has changed.
_OF_THE_CHANGE = 0.01


def replay(run: Path, round: Round, changes: Values, local: Local, *, runs: bool = True) -> Replica:
    """`changes` are options that leave the weights as they are, such as what to score them on.

    Unless the model `runs` afterwards, the code of its task does not matter.
    """
    with Ledger(run) as ledger:
        through, stored = _find(ledger, round), ledger.spec()
        # A base model that the run folder holds has moved with it.
        if (name := Path(stored["large_model"]).name).startswith("base-") and (run / name).is_dir():
            stored["large_model"] = str(run / name)
        spec = ReplaySpec.of(_changed(stored, changes))
        task = stored_task(run, spec.dataset)
        with waiting("Loading the model", downloading):
            replica = Replica(spec, choose_hardware(spec.model_dtype, local), task=task)
        needed = ("perturbation", "dataset", "objective") if runs else ("perturbation",)
        own = plugin_pins({name: (stored | spec.model_dump()).get(name) for name in needed})
        own |= {"weights": replica.learner.pins["weights"]} if task else replica.learner.pins
        if differs := difference(ledger.fact("pins") or {}, own):
            raise InputError(differs)
        with waiting("Replaying", lambda: f"round {replica.round:,} of {through:,}"):
            if through:
                _advance(replica, ledger, through)
    return replica


def data_of(run: Path, replica: Replica, data_dir: Path | None) -> Data:
    """With the options that divided the run's data, since those decide which rows were held out."""
    with Ledger(run) as ledger:
        spec = DataOptions.model_construct(**ledger.spec() | replica.spec.model_dump())
    folder = data_dir or recorded_data_dir(run, spec.dataset)
    return Data(spec, folder, replica.learner.tokenizer, replica.learner.kind)


def check_unchanged(run: Path, given: Given, changeable: tuple[str, ...]) -> None:
    """Nothing overrides a stored spec."""
    with Ledger(run) as ledger:
        if conflict := given.conflict(ledger.spec(), free=changeable):
            raise InputError(f"{conflict}; a run replays only as it was trained")


def _advance(replica: Replica, ledger: Ledger, through: int) -> None:
    last = ledger.entry(through)
    checked = next((r for r in range(through, 0, -1) if ledger.sketch(r)), 0)
    family = family_of(ledger.entry(checked or through))
    at_base = replica.sketch(family, checked)
    write = _weights_writer(replica, ledger, through) if last.rule.name == "weights" else replica
    if checked > replica.round:
        write.queue(ledger.entries(checked, after=replica.round))
        write.write()
    if at_base and checked == replica.round != 0:
        stored, steps = ledger.sketch(checked), checked * replica.spec.local_update_steps
        allowed = sketches.rounding(stored, steps)
        allowed += _OF_THE_CHANGE * sketches.distance(stored, at_base)
        if not sketches.distance(stored, replica.sketch(family)) <= allowed:
            raise InputError(
                f"round {checked} does not replay to the weights that the run had. A plugin, the "
                f"data of a first-order run, or a file in {ledger.path.parent} has changed"
            )
    write.queue(ledger.entries(through, after=replica.round))
    write.write()
    if not all(map(math.isfinite, replica.sketch(family)[:1])):
        raise RunError(f"the weights of round {through} are not finite; give an earlier --round")


def _weights_writer(replica: Replica, ledger: Ledger, through: int) -> Replica | WeightAveraging:
    """A round whose weights were kept is read. Any other is trained again, on the run's data."""
    run = ledger.path.parent
    if file := (kept := kept_weights(run)).get(through):
        load_weights(file, replica)
        replica.round = through
        return replica
    spec = Spec.of(ledger.spec())
    learner = replica.learner
    shares = Shares(spec, recorded_data_dir(run, spec.dataset), learner.tokenizer, learner.kind)
    try:
        own = {TRAINING_DATA: shares.of(0)[0].digest}
        if difference(ledger.fact("pins") or {}, own):
            raise InputError("they have changed")
    except InputError as error:
        raise InputError(
            f"round {through} must be trained again on the run's data, but {error}. The rounds "
            f"whose weights are kept are: {', '.join(map(str, sorted(kept))) or 'none'}"
        ) from None
    return WeightAveraging(Workspace.of(spec, replica, shares), run)


def _changed(stored: Values, changes: Values) -> Values:
    """Another task comes with its own prompt, length and objective."""
    if changes.get("dataset", stored["dataset"]) != stored["dataset"]:
        of_the_task = (
            "prompt",
            "answers",
            "labels",
            "answer_scoring",
            "label_column",
            "column_names",
            "max_length",
            "objective",
        )
        stored = {name: value for name, value in stored.items() if name not in of_the_task}
        stored |= TaskOptions.defaults_for(changes)
    return {**stored, **changes}


def _find(ledger: Ledger, round: Round) -> int:
    stops_early = ledger.spec().get("patience") and ledger.best_round() is not None
    if round == "best" or (round is None and stops_early):
        if (best := ledger.best_round()) is None:
            raise InputError("--round=best needs evaluations, and this run has none")
        return best
    if round is None:
        if reason := ledger.fact("diverged"):
            raise RunError(reason)
        return ledger.rounds
    if not (isinstance(round, int) and 0 <= round <= ledger.rounds):
        raise InputError(f"--round={round}, but the run has {ledger.rounds} rounds")
    return round
