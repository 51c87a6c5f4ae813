"""From a round's measurements to its entry's steps."""

from collections.abc import Sequence

import numpy as np

from zo_fed.config.options import Spec
from zo_fed.errors import RunError
from zo_fed.federation.collection import Answer
from zo_fed.federation.steps import as_step, slopes_of
from zo_fed.protocol import Step
from zo_fed.zo.addresses import generator
from zo_fed.zo.aggregators import AGGREGATORS
from zo_fed.zo.attacks import ATTACKS
from zo_fed.zo.compression import vote
from zo_fed.zo.estimators import Array
from zo_fed.zo.methods import METHODS

_LARGEST = float(np.finfo(np.float32).max)


def aggregate(spec: Spec, round: int, answers: Sequence[Answer], weights: Array) -> list[Step]:
    """A late answer has the directions of the round that it was asked in, and keeps its share."""
    steps = [Step() for _ in range(spec.local_update_steps)]
    for asked in sorted({answer.round for answer in answers}):
        group = [index for index, answer in enumerate(answers) if answer.round == asked]
        measured = [answers[index].measurement for index in group]
        reports = np.array([[slopes_of(step, spec) for step in own.steps] for own in measured])
        faulty = sum(own.place < (spec.num_byz or 0) for own in measured)
        combined = _combine(spec, round, reports, weights[group], faulty)
        for index, (step, slopes) in enumerate(zip(steps, combined, strict=True)):
            share = weights[group].sum() / weights.sum()
            own = as_step(slopes * share, spec, "entry", round, index, asked)
            (step if asked == round else step.late.add(round=asked)).MergeFrom(own)
    return steps


def _combine(spec: Spec, round: int, reports: Array, weights: Array, faulty: int) -> Array:
    """From `[clients, steps, scalars]`, the first `faulty` being so, to `[steps, directions]`."""
    if solve := METHODS[spec.method].aggregate:
        return np.array([solve(step, weights) for step in reports.swapaxes(0, 1)])
    slopes = reports.reshape(len(reports), -1)
    if spec.byz_type and faulty:
        slopes[:faulty] = ATTACKS[spec.byz_type](
            slopes, faulty, generator(spec.seed, "faults", round)
        )
    if spec.compression == "sign":
        combined = vote(slopes, weights, spec.seed, "ties", round)
    else:
        combined = np.asarray(AGGREGATORS[spec.aggregation](slopes, weights, spec.num_byz or 0))
    if combined.shape != slopes.shape[1:] or not (np.abs(combined) <= _LARGEST).all():
        raise RunError(
            f"--aggregation={spec.aggregation} did not give one finite value for each slope"
        )
    return combined.reshape(reports.shape[1:])
