"""A client's part in a round: local steps on scratch state, reported as a few scalars."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from zo_fed.engine.overlay import Probes
from zo_fed.federation.replica import Replica
from zo_fed.federation.steps import as_step
from zo_fed.protocol import Instruction, Measurement, Step
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.shares import Shares
from zo_fed.zo import addresses, rge
from zo_fed.zo.addresses import Keys
from zo_fed.zo.estimators import ESTIMATORS, Array
from zo_fed.zo.privacy import Mechanism
from zo_fed.zo.update import Trajectory


def measure(replica: Replica, shares: Shares, instruction: Instruction) -> list[Measurement]:
    """One measurement for each of the instruction's places."""
    places = instruction.places
    if instruction.kind == Instruction.CALIBRATE:
        return [_curvature(replica, shares, place) for place in places]
    # Until their local steps part them, clients stand at the same point and can share passes.
    groups = [places] if replica.spec.local_update_steps == 1 else [[place] for place in places]
    return [m for group in groups for m in _local_steps(replica, shares, instruction, group)]


def _local_steps(
    replica: Replica, shares: Shares, instruction: Instruction, places: Sequence[int]
) -> list[Measurement]:
    spec, method, round = replica.spec, replica.method, instruction.base_round + 1
    measurements = [Measurement(place=place) for place in places]
    trajectory = replica.at_rest()
    for step in range(spec.local_update_steps):
        keys = addresses.direction_keys(spec.seed, round, step, instruction.directions)
        batches = [shares.batch(round, place, step) for place in places]
        estimates = _estimate(replica, batches, keys, trajectory)
        for own, batch, (losses, slopes, passes) in zip(
            measurements, batches, estimates, strict=True
        ):
            if not np.isfinite(slopes).all():  # for the master to refuse
                losses, slopes = np.full_like(losses, np.inf), np.zeros_like(slopes)
            report = method.report(losses, slopes)
            own.steps.append(as_step(report, spec, own.place, round, step))
            own.loss += losses.mean() / spec.local_update_steps
            own.forward_passes += passes
            own.cut += batch.cut
        if step + 1 < spec.local_update_steps:
            alone = method.aggregate(report[None], np.ones(1)) if method.aggregate else report
            trajectory = trajectory.step(keys, alone, instruction.lr)
    return measurements


def measure_privately(
    replica: Replica, shares: Shares, instruction: Instruction, place: int, mechanism: Mechanism
) -> Measurement:
    """Of the data, the measurement holds only what the mechanism has released."""
    spec, round, (split, share) = replica.spec, instruction.base_round + 1, shares.of(place)
    assert spec.dp_clip
    own, trajectory, agreed = Measurement(place=place), replica.at_rest(), replica.team.agreed
    for step in range(spec.local_update_steps):
        keys = addresses.direction_keys(spec.seed, round, step, instruction.directions)
        losses, slopes = np.zeros(0), np.zeros((len(keys), 0))
        if picks := share[agreed(partial(mechanism.sample, len(share)))].tolist():
            [(losses, slopes, _)] = _estimate(replica, [split.batch(picks)], keys, trajectory)
        release = partial(mechanism.release, losses, slopes, spec.dp_clip, spec.train_batch_size)
        loss, report = agreed(release)
        own.steps.append(as_step(report, spec, place, round, step))
        own.loss += loss / spec.local_update_steps
        own.forward_passes += spec.train_batch_size * _count_probes(replica, keys)
        trajectory = trajectory.step(keys, report, instruction.lr)
    return own


def _count_probes(replica: Replica, keys: Keys) -> int:
    asked: list[Array] = []

    def no_losses(keys: Keys, lengths: Array) -> Array:
        asked.append(lengths)
        return np.zeros((len(keys), 1))

    ESTIMATORS[replica.spec.grad_estimate_method](no_losses, keys, replica.spec.mu)
    return sum(map(len, asked))


def _curvature(replica: Replica, shares: Shares, place: int) -> Measurement:
    keys = addresses.keys(rge.CALIBRATION_DIRECTIONS, replica.spec.seed, "calibration", place)
    [(losses, slopes, passes)] = _estimate(
        replica, [shares.batch(0, place, 0)], keys, replica.at_rest()
    )
    curvature = Step(slopes=[float(np.mean(slopes**2))])
    return Measurement(place=place, steps=[curvature], loss=losses.mean(), forward_passes=passes)


def _estimate(
    replica: Replica, batches: Sequence[Batch | Pairs], keys: Keys, trajectory: Trajectory
) -> list[tuple[Array, Array, float]]:
    """For each batch: losses `[examples]`, slopes `[directions, examples]`, and their cost."""
    together = reduce(operator.add, batches)
    moved = trajectory.change if len(trajectory.keys) else None
    passes = np.zeros(len(batches))

    def losses_at(keys: Keys, lengths: Array) -> Array:
        probes = Probes(replica.directions, keys, lengths, moved, replica.method.reads_only)
        passes[:] += [replica.learner.passes(batch, probes) for batch in batches]
        return replica.team.divided(lambda part: replica.learner.losses(part, probes), together)

    with np.errstate(invalid="ignore"):
        losses, slopes = ESTIMATORS[replica.spec.grad_estimate_method](
            losses_at, keys, replica.spec.mu
        )
    cuts = list(accumulate(len(batch) for batch in batches[:-1]))
    return list(zip(np.split(losses, cuts), np.split(slopes, cuts, axis=1), passes, strict=True))
