"""A replica's weights, and the update rules that write them."""

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import linear
from zo_fed.engine.quantized import Int8Matrix
from zo_fed.engine.workers import spread
from zo_fed.zo.directions import DirectionSpace, DrawnTerms, Summable, as_matrix
from zo_fed.zo.terms import Array, DirectionKeys, Rule
from zo_fed.zo.update import Combination, Trajectory

_EPSILON = 1e-8


class Weights:
    """Each parameter, seen as a matrix.

    `exact` is float32 whatever the precision of the products, so no update is lost to rounding: a
    product's half-precision operand is rounded from it when needed. That takes the memory that
    half-precision weights and their remainder would. Passes read `working`, which is `exact`
    itself unless that is offloaded to the host.
    """

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self._workers, self._device = hardware.workers, hardware.device
        self.exact: dict[str, Tensor] = {}
        self.working: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}  # momentum; empty until a step has some
        self._moments: dict[str, tuple[Tensor, Tensor]] = {}
        self._adam_steps = 0
        self._int8: dict[str, Int8Matrix] = {}
        self._lock = threading.Lock()
        self._transposed = {f"{n}.weight" for n, m in model.named_modules() if type(m).__name__ == "Conv1D"}
        for name, parameter in model.named_parameters():
            self.exact[name] = self.working[name] = parameter.data.view(as_matrix(parameter.shape))
            if parameter.is_cpu:
                # A checkpoint is mapped copy-on-write. Owning each page now keeps that cost out of
                # the first round, and a later change to the file out of the weights.
                parameter.data.mul_(1)
            if hardware.offload:
                dtype = hardware.dtype if parameter.dim() > 1 else torch.float32
                self.working[name] = self.exact[name].to(hardware.device, dtype, copy=True)

    def read(self, name: str, rows: Tensor | None = None) -> Tensor:
        """A tensor or some of its rows, on the device that computes."""
        weight = self.working[name]
        return (weight if rows is None else weight[rows.to(weight.device)]).to(self._device)

    def in_int8(self, name: str) -> Int8Matrix:
        """A linear layer's matrix, rounded anew after each write."""
        with self._lock:
            if name not in self._int8:
                weight = self.read(name)
                oriented = weight.T if name in self._transposed else weight
                self._int8[name] = Int8Matrix(oriented, self._device)
            return self._int8[name]

    def fork(self, names: Collection[str]) -> "Weights":
        """A copy in which SGD may write these tensors. It shares the others."""
        forked = copy.copy(self)
        # SGD replaces a buffer, and never writes one. `working` keeps its ties to `exact`.
        forked.buffers, forked._int8 = dict(self.buffers), dict(self._int8)
        copies = {id(t[name]): t[name] for t in (self.exact, self.working) for name in names}
        copies = {key: tensor.clone() for key, tensor in copies.items()}
        forked.exact, forked.working = (
            {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}
            for tensors in (self.exact, self.working)
        )
        return forked

    def advance(self, trajectory: Trajectory, space: DirectionSpace) -> None:
        """Take all of a trajectory's steps in one pass over the weights."""
        change, buffer = trajectory.change, trajectory.buffer
        of_change = self._terms(space, change.keys, change.coefficients)
        of_buffer = (
            self._terms(space, buffer.keys, buffer.coefficients) if trajectory.momentum else None
        )

        def write(name: str) -> None:
            # Both are combinations of the old weights and the old buffer.
            parts = of_buffer and [part for _, part in self.combine(name, buffer, of_buffer(name))]
            # Decay joins the change before that is added: 1 - lr * decay alone rounds to 1.
            for rows, values in self.combine(name, change, of_change(name)):
                self.exact[name][rows].add_(values)
            if parts:
                self.buffers[name] = torch.cat(parts)

        self._write_each(write, space.names)

    def advance_adam(
        self, keys: DirectionKeys, gradient: Array, space: DirectionSpace, lr: float, rule: Rule
    ) -> None:
        """A step of `torch.optim.Adam`. It is not linear, so each takes a pass."""
        self._adam_steps += 1
        of_mean, of_squares = (1 - beta**self._adam_steps for beta in (rule.beta1, rule.beta2))
        terms, rate = self._terms(space, keys, gradient), _float32(lr * of_squares**0.5 / of_mean)

        def write(name: str) -> None:
            weight = self.exact[name]
            if name not in self._moments:
                self._moments[name] = torch.zeros_like(weight), torch.zeros_like(weight)
            for rows, values in terms(name).sums(name, linear):
                mean, squares = (moment[rows] for moment in self._moments[name])
                if rule.weight_decay:
                    values.add_(weight[rows], alpha=rule.weight_decay)
                mean.lerp_(values, 1 - rule.beta1)
                squares.lerp_(values.square_(), 1 - rule.beta2)
                size = torch.sqrt(squares, out=values).add_(_EPSILON * of_squares**0.5)
                weight[rows].addcdiv_(mean, size, value=-rate)

        self._write_each(write, space.names)

    def precondition(self, gradient: DrawnTerms, space: DirectionSpace, smoothing: float) -> None:
        """A running mean H, from 1, takes in the squared gradient. The space keeps 1 / sqrt(H)."""
        space.check_dense(space.names)

        def write(name: str) -> None:
            if name not in space.preconditioner:
                space.preconditioner[name] = torch.ones_like(self.exact[name])
            for rows, values in gradient.sums(name):
                factors = space.preconditioner[name][rows]
                factors.pow_(-2).lerp_(values.square_().add_(_EPSILON), 1 - smoothing).rsqrt_()

        self._write_each(write, space.names)

    def combine(
        self, name: str, combination: Combination, terms: Summable
    ) -> Iterator[tuple[slice, Tensor]]:
        """One tensor of a combination whose directions are `terms`, as (rows, `[rows, width]`)."""
        for rows, values in terms.sums(name, linear):
            yield rows, self.add_state(name, combination, rows, values)

    def add_state(
        self, name: str, combination: Combination, rows: slice | Tensor, values: Tensor
    ) -> Tensor:
        """Add a combination's share of the weights and the buffer to its directions' `values`."""
        for state, share in (
            (self.exact[name], combination.of_weights),
            (self.buffers.get(name), combination.of_buffer),
        ):
            if share and state is not None:
                index = rows if isinstance(rows, slice) else rows.to(state.device)
                values.add_(state[index].to(values.device), alpha=_float32(share))
        return values

    def _terms(
        self, space: DirectionSpace, keys: DirectionKeys, coefficients: Array
    ) -> Callable[[str], Summable]:
        """Entries are applied to each tensor where it lies."""
        devices = {name: self.exact[name].device for name in space.names}
        return space.terms_by_tensor(keys, coefficients, devices)

    def _write_each(self, write: Callable[[str], None], names: Iterable[str]) -> None:
        def whole(name: str) -> None:
            write(name)
            self._int8.pop(name, None)
            if self.working[name] is not self.exact[name]:
                self.working[name].copy_(self.exact[name])

        spread(whole, sorted(names, key=lambda name: -self.exact[name].numel()), self._workers)


def _float32(factor: float) -> float:
    """PyTorch raises for a finite factor beyond float32. As infinity, it shows as divergence."""
    return factor if abs(factor) < torch.finfo(torch.float32).max else factor * torch.inf
