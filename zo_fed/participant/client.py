"""A client as a method sees it: losses and slopes on its batches, and steps on scratch weights."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate
from statistics import fmean

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from zo_fed.config.spec import Spec
from zo_fed.engine.overlay import LayerProbes, LayerVectors, Probes
from zo_fed.engine.weights import Weights
from zo_fed.errors import InputError
from zo_fed.methods.method import Method, Plan, State
from zo_fed.methods.options import ProbeOptions
from zo_fed.models.twin import StockTwin
from zo_fed.participant.replica import Replica
from zo_fed.protocol import Measurement
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.shares import Shares
from zo_fed.zo.estimators import estimate
from zo_fed.zo.factors import Factors, joined
from zo_fed.zo.terms import Array, DirectionKeys, Directions, Grid, Terms, flattened
from zo_fed.zo.update import Trajectory

# Each pass reads every local step so far as an overlay. With more, a scratch copy is far faster.
_MOST_OVERLAID_STEPS = 16


class NotFinite(Exception):
    """A client's slopes are not finite, so it has nothing to report."""


@dataclass
class Workspace:
    """What the clients of one process work with."""

    spec: Spec
    method: Method
    replica: Replica
    shares: Shares
    twin: StockTwin | None

    @classmethod
    def of(cls, spec: Spec, replica: Replica, shares: Shares) -> "Workspace":
        """Before the replica's first pass, as the engine rewires its model."""
        method = spec.new_method()
        trained = replica.trained(method.family().tensors)
        if not method.backpropagates:
            return cls(spec, method, replica, shares, None)
        replica.weights.require_exact("backpropagation")
        replica.weights.make_exact(list(replica.weights.shapes))
        return cls(spec, method, replica, shares, StockTwin(replica.learner.model, trained))


@dataclass
class SharedPasses:
    """Clients of one process that begin with the same probes run them as one batch."""

    client_ids: Sequence[int]
    batches: dict[int, Batch | Pairs] = field(default_factory=dict)
    losses: dict[bytes, dict[int, Array]] = field(default_factory=dict)


class Client:
    """`memory` is this client's own from round to round. Losing it must cost only accuracy."""

    def __init__(
        self,
        workspace: Workspace,
        client_id: int,
        plan: Plan,
        shared: SharedPasses | None = None,
    ) -> None:
        self.id, self.plan, self._workspace, self._shared = client_id, plan, workspace, shared
        self.memory: State = {}
        self._spec, self._replica, method = workspace.spec, workspace.replica, workspace.method
        self._family, rule = method.family(), method.rule()
        self._probing = method.options if isinstance(method.options, ProbeOptions) else None
        self._at_start = self._trajectory = Trajectory(rule.momentum, rule.weight_decay)
        self._scratch: Weights | None = None
        self._step, self._passes = 0, 0.0
        # By step: its batch, and that batch's mean loss.
        self._batches: dict[int, Batch | Pairs] = {}
        self._mean_losses: dict[int, float] = {}

    def probe(self, directions: Directions) -> tuple[Array, Array]:
        """The batch's losses `[examples]` and slopes `[directions, examples]`."""
        losses, slopes = self._estimate(directions)
        if not np.isfinite(slopes).all():
            raise NotFinite
        self._mean_losses.setdefault(self._step, losses.mean())
        return losses, slopes

    def probe_layers(
        self, grids: Sequence[Grid], mu: float, *, inputs_of: Sequence[Grid] = ()
    ) -> Factors:
        """The batch's slopes along whole grids, for one cheap probe a row.

        The result has a layer for each of `grids`, and then one without slopes for each of
        `inputs_of`. `mu` is a probe's length, as a share of the activations' size.
        """
        seed, replica, layers = self._spec.seed, self._replica, []
        for number, grid in enumerate([*grids, *inputs_of]):
            keys = grid.keys(seed).reshape(grid.rows, grid.columns)
            name, outputs, inputs = replica.space(self._family).grid_vectors(keys)
            layers.append(
                LayerVectors(name, outputs if number < len(grids) else outputs[:0], inputs)
            )
        self._write_steps()
        address = seed, "tokens", self.plan.round, self.id, self._step
        probes = LayerProbes(self._scratch or replica.weights, layers, mu, address)
        measure = partial(replica.learner.factors, probes=probes)
        factors = joined(replica.hardware.group.of_parts(measure, self._batch()))
        self._passes += factors.passes
        if not factors.is_finite:
            raise NotFinite
        self._mean_losses.setdefault(self._step, np.logaddexp(0, factors.margins).mean())
        return factors

    def losses(self, directions: Directions, lengths: ArrayLike) -> Array:
        """The batch's losses at w + lengths[i] z[i], as `[directions, examples]`."""
        lengths = np.broadcast_to(np.asarray(lengths, float), len(directions))
        losses = self._losses_at(directions.keys(self._spec.seed), lengths)
        self._mean_losses.setdefault(self._step, losses[np.abs(lengths).argmin()].mean())
        return losses

    def step(self, *gradient: Terms) -> None:
        """Go on to a new batch. With a gradient, first take a step of SGD on scratch weights."""
        if gradient:
            keys, coefficients = flattened(gradient, self._spec.seed)
            self._trajectory = self._trajectory.step(keys, coefficients, self.plan.lr)
        self._step += 1

    @torch.enable_grad()
    def descend(self, momentum: float = 0, weight_decay: float = 0) -> dict[str, Tensor]:
        """Each trained tensor's change in --local-update-steps of SGD, by backpropagation."""
        if (twin := self._workspace.twin) is None:
            raise InputError("a method that calls client.descend must set backpropagates = True")
        optimizer = torch.optim.SGD(twin.reset(), self.plan.lr, momentum, 0, weight_decay)
        for _ in range(self._spec.local_update_steps):
            loss = self._replica.learner.stock_loss(twin.model, batch := self._batch())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            self._mean_losses[self._step], self._passes = loss.item(), self._passes + len(batch)
            self._step += 1
        changes = twin.changes()
        if not all(change.sum().isfinite() for change in changes.values()):
            raise NotFinite
        return changes

    def project(self, change: Tensor, directions: Directions) -> Array:
        """The dot products of one tensor's change with directions that lie in that tensor."""
        space = self._replica.space(self._family)
        terms = space.terms(directions.keys(self._spec.seed), np.ones(len(directions)))
        return terms.dots(space.names[directions.tensor or 0], change)

    def measurement(self) -> Measurement:
        """Its account of what it has measured, to which the report is added."""
        return Measurement(
            client_id=self.id,
            loss=fmean(self._mean_losses.values() or [0]),
            forward_passes=self._passes,
            cut=sum(batch.cut for batch in self._batches.values()),
        )

    def _estimate(self, directions: Directions) -> tuple[Array, Array]:
        options = self._probing or ProbeOptions()
        return estimate(
            options.grad_estimate_method,
            self._losses_at,
            directions.keys(self._spec.seed),
            options.mu,
        )

    def _batch(self) -> Batch | Pairs:
        if self._step not in self._batches:
            known = self._shared.batches.get(self.id) if self._shared and not self._step else None
            shares, round = self._workspace.shares, self.plan.round
            self._batches[self._step] = known or shares.batch(round, self.id, self._step)
        return self._batches[self._step]

    def _losses_at(self, keys: DirectionKeys, lengths: Array) -> Array:
        batch, probes, shared = self._batch(), self._probes(keys, lengths), self._shared
        self._passes += self._replica.learner.passes(batch, probes)
        if shared is None or self._step:
            return self._run(batch, probes)
        if (asked := keys.tobytes() + lengths.tobytes()) not in shared.losses:
            shares, round = self._workspace.shares, self.plan.round
            batches = shared.batches = shared.batches or {
                id: batch if id == self.id else shares.batch(round, id, 0)
                for id in shared.client_ids
            }
            together = self._run(reduce(operator.add, batches.values()), probes)
            parts = np.split(together, list(accumulate(map(len, batches.values())))[:-1], axis=1)
            shared.losses[asked] = dict(zip(batches, parts, strict=True))
        return shared.losses[asked][self.id].copy()

    def _run(self, batch: Batch | Pairs, probes: Probes) -> Array:
        learner, group = self._replica.learner, self._replica.hardware.group
        return group.divided(lambda part: learner.losses(part, probes), batch)

    def _probes(self, keys: DirectionKeys, lengths: Array) -> Probes:
        if self._spec.local_update_steps > _MOST_OVERLAID_STEPS:
            self._write_steps()
        moved = self._trajectory.change if len(self._trajectory.keys) else None
        return Probes(self._replica.space(self._family), keys, lengths, moved, self._scratch)

    def _write_steps(self) -> None:
        """Take the local steps so far on scratch weights."""
        if self._trajectory.steps:
            self._scratch = self._scratch or self._replica.fork(self._family)
            self._scratch.advance(self._trajectory, self._replica.space(self._family))
            self._trajectory = self._at_start
