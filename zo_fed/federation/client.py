"""A client's part in a round: local steps on scratch state, reported as slopes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from zo_fed.engine.forward import Probes
from zo_fed.federation.replica import Replica
from zo_fed.protocol import Instruction, Measurement, Step
from zo_fed.tasks.batches import Batch, Shares
from zo_fed.zo.addresses import Keys, direction_keys
from zo_fed.zo.estimators import ESTIMATORS, Array
from zo_fed.zo.update import Trajectory


def measure(replica: Replica, shares: Shares, instruction: Instruction) -> list[Measurement]:
    """One measurement for each of the instruction's places."""
    places = instruction.places
    # Until their local steps part them, clients stand at the same point and can share passes.
    groups = [places] if replica.spec.local_update_steps == 1 else [[place] for place in places]
    return [m for group in groups for m in _local_steps(replica, shares, instruction, group)]


def _local_steps(
    replica: Replica, shares: Shares, instruction: Instruction, places: Sequence[int]
) -> list[Measurement]:
    spec, round = replica.spec, instruction.base_round + 1
    estimate = ESTIMATORS[spec.grad_estimate_method]
    measurements = [Measurement() for _ in places]
    trajectory = replica.at_rest()
    for step in range(spec.local_update_steps):
        keys = direction_keys(spec.seed, round, step, spec.num_pert)
        batches = [shares.batch(round, place, step) for place in places]
        meter = _Meter(replica, batches, trajectory)
        losses, slopes = estimate(meter.losses, keys, spec.mu)
        for measurement, own in zip(measurements, meter.columns, strict=True):
            measurement.steps.append(Step(slopes=slopes[:, own].mean(axis=1)))
            measurement.loss += losses[own].mean() / spec.local_update_steps
            measurement.forward_passes += meter.passes * (own.stop - own.start)
        trajectory = trajectory.step(keys, slopes.mean(axis=1), instruction.lr)
    return measurements


class _Meter:
    """The losses of some batches near one point, and the passes that each example has cost."""

    def __init__(self, replica: Replica, batches: Sequence[Batch], trajectory: Trajectory) -> None:
        self._batch = Batch([e for batch in batches for e in batch.examples], batches[0].answers)
        self._engine = replica.engine
        moved = trajectory.change if len(trajectory.keys) else None
        self._probes = partial(Probes, replica.directions, moved=moved)
        ends = np.cumsum([len(batch.examples) for batch in batches]).tolist()
        self.columns = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self.passes = 0.0

    def losses(self, keys: Keys, lengths: Array) -> Array:
        self.passes += len(keys)
        return self._engine.losses(self._batch, self._probes(keys, lengths))
