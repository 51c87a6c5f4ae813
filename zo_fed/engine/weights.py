"""A replica's weights, and the update rules that write them."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import linear
from zo_fed.engine.workers import spread
from zo_fed.zo.directions import Directions, Terms, as_matrix
from zo_fed.zo.update import Adam, Combination, Trajectory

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

    def advance(self, trajectory: Trajectory, directions: Directions) -> None:
        """Take all of a trajectory's steps in one pass over the weights."""
        change, buffer = trajectory.change, trajectory.buffer
        change_terms = directions.terms(change.keys, change.coefficients)
        buffer_terms = (
            directions.terms(buffer.keys, buffer.coefficients) if trajectory.momentum else None
        )

        def write(name: str) -> None:
            # Both are combinations of the old weights and the old buffer.
            new_buffer = self.combined(name, buffer, buffer_terms) if buffer_terms else None
            # Decay joins the change before that is added: 1 - lr * decay alone rounds to 1.
            for rows, values in self.combine(name, change, change_terms):
                self.exact[name][rows].add_(values)
            if new_buffer is not None:
                self.buffers[name] = new_buffer

        self._write_each(write, directions.names)

    def advance_adam(self, estimate: Terms, lr: float, adam: Adam, step: int) -> None:
        """A step, from 1, of `torch.optim.Adam`. It is not linear, so each takes a pass."""
        of_mean, of_squares = (1 - beta**step for beta in (adam.beta1, adam.beta2))

        def write(name: str) -> None:
            weight = self.exact[name]
            if name not in self._moments:
                self._moments[name] = torch.zeros_like(weight), torch.zeros_like(weight)
            for rows, gradient in estimate.sums(name, linear):
                mean, squares = (moment[rows] for moment in self._moments[name])
                if adam.weight_decay:
                    gradient.add_(weight[rows], alpha=adam.weight_decay)
                mean.lerp_(gradient, 1 - adam.beta1)
                squares.lerp_(gradient.square_(), 1 - adam.beta2)
                size = torch.sqrt(squares, out=gradient).add_(_EPSILON * of_squares**0.5)
                weight[rows].addcdiv_(mean, size, value=-lr * of_squares**0.5 / of_mean)

        self._write_each(write, estimate.names)

    def precondition(self, estimate: Terms, directions: Directions, smoothing: float) -> None:
        """HiSo's H, from 1, takes in a gradient estimate. Directions keep 1 / sqrt(H)."""

        def write(name: str) -> None:
            if name not in directions.stretches:
                directions.stretches[name] = torch.ones_like(self.exact[name])
            for rows, gradient in estimate.sums(name):
                stretch = directions.stretches[name][rows]
                stretch.pow_(-2).lerp_(gradient.square_().add_(_EPSILON), 1 - smoothing).rsqrt_()

        self._write_each(write, estimate.names)

    def _write_each(self, write: Callable[[str], None], names: Iterable[str]) -> None:
        def whole(name: str) -> None:
            write(name)
            if self.working[name] is not self.exact[name]:
                self.working[name].copy_(self.exact[name])

        spread(whole, sorted(names, key=lambda name: -self.exact[name].numel()), self._workers)

    def combined(self, name: str, combination: Combination, terms: Terms) -> Tensor:
        return torch.cat([values for _, values in self.combine(name, combination, terms)])

    def combine(
        self, name: str, combination: Combination, terms: Terms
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
                values.add_(state[index].to(values.device), alpha=share)
        return values
