"""A replica's weights, and the update rules that write them."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import linear
from zo_fed.engine.rounded import RoundedMatrices
from zo_fed.engine.storage import Storage
from zo_fed.engine.workers import spread
from zo_fed.errors import InputError
from zo_fed.zo.directions import DirectionSpace, DrawnTerms, Summable
from zo_fed.zo.terms import Array, DirectionKeys, Rule
from zo_fed.zo.update import Combination, Trajectory

log = logging.getLogger(__name__)

_EPSILON = 1e-8


class Weights(Storage):
    """A trained tensor is exact whatever the precision of the products, so no update is lost to
    rounding. Where that does not fit, rounded.py achieves the same in half precision."""

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.rounded: RoundedMatrices | None = None
        self.buffers: dict[str, Tensor] = {}  # momentum; empty until a step has some
        self.means: dict[str, Tensor] = {}  # and Adam's two moments
        self.squares: dict[str, Tensor] = {}
        self.adam_steps = 0

    def prepare_to_train(self, names: Collection[str]) -> None:
        needed = self.bytes_with_exact(names)
        if not (
            self.rounded or self.compact.keys().isdisjoint(names) or self.hardware.fits(needed)
        ):
            if self.hardware.storage not in ("float16", "bfloat16"):
                raise InputError(
                    f"with its trained tensors in float32, the model needs {needed / 1e9:,.1f} GB "
                    "and does not fit. Train fewer, with --lora or --trainable"
                )
            log.info("Float32 weights would not fit, so they are kept in half precision")
            self.rounded = RoundedMatrices(self.checkpoint)
        if not self.rounded:
            self.make_exact(names)

    def require_exact(self, what: str) -> None:
        if self.rounded:
            raise InputError(
                f"{what} needs the trained tensors in float32, and they do not fit. Do without it, "
                "or train fewer with --lora or --trainable"
            )

    def fork(self, names: Collection[str]) -> "Weights":
        """A copy in which SGD may write these tensors. It shares the others."""
        self.require_exact("this number of --local-update-steps")
        forked = self.with_copies(names)
        forked.buffers = dict(self.buffers)  # SGD replaces a buffer, and never writes one
        return forked

    def advance(self, trajectory: Trajectory, space: DirectionSpace) -> None:
        """Take all of a trajectory's steps in one pass over the weights."""
        change, buffer = trajectory.change, trajectory.buffer
        if self.hardware.fused and not (trajectory.momentum or self.rounded):
            from zo_fed.engine import fused

            if fused.can_add(space, change):
                fused.add_terms(self.exact, space.terms(change.keys, change.coefficients), change)
                for name in space.names:
                    self.written(name)
                return
        if self.rounded:
            self._advance_rounded(self.rounded, change, space)
            return
        of_change = self._terms(space, change.keys, change.coefficients)
        of_buffer = (
            self._terms(space, buffer.keys, buffer.coefficients) if trajectory.momentum else None
        )

        def write(name: str) -> None:
            # Both are combinations of the old weights and the old buffer.
            parts = of_buffer and [part for _, part in self.combine(name, buffer, of_buffer(name))]
            self._add(name, self.combine(name, change, of_change(name)))
            if parts:
                self.buffers[name] = torch.cat(parts)

        self._write_each(write, space.names)

    def _advance_rounded(
        self, rounded: RoundedMatrices, change: Combination, space: DirectionSpace
    ) -> None:
        rounded.record(change, space)

        def write(name: str) -> None:
            weight = self._tensor(name)
            if name not in self.exact and rounded.is_due(name, change):
                rounded.rebuild(name, weight, space)
                return
            own, device = space.on(weight.device).within(name), {name: weight.device}
            terms = own.terms_by_tensor(change.keys, change.coefficients, device)(name)
            if name in self.exact:
                self._add(name, self.combine(name, change, terms))
            else:
                rounded.step(name, weight, self.combine(name, change, terms))

        self._write_each(write, space.names)

    def advance_adam(
        self, keys: DirectionKeys, gradient: Array, space: DirectionSpace, lr: float, rule: Rule
    ) -> None:
        """A step of `torch.optim.Adam`. It is not linear, so each takes a pass."""
        self.adam_steps += 1
        of_mean, of_squares = (1 - beta**self.adam_steps for beta in (rule.beta1, rule.beta2))
        terms, rate = self._terms(space, keys, gradient), _float32(lr * of_squares**0.5 / of_mean)

        def write(name: str) -> None:
            weight = self.exact[name]
            if name not in self.means:
                self.means[name], self.squares[name] = (torch.zeros_like(weight) for _ in range(2))
            for rows, values in terms(name).sums(name, linear):
                mean, squares = self.means[name][rows], self.squares[name][rows]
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
            (self._tensor(name), combination.of_weights),
            (self.buffers.get(name), combination.of_buffer),
        ):
            if share and state is not None:
                index = rows if isinstance(rows, slice) else rows.to(state.device)
                values.add_(state[index].to(values.device), alpha=_float32(share))
        return values

    def _add(self, name: str, change: Iterator[tuple[slice, Tensor]]) -> None:
        """Decay has joined the change already: 1 - lr * decay alone rounds to 1."""
        for rows, values in change:
            self.exact[name][rows].add_(values)

    def _tensor(self, name: str) -> Tensor:
        """A trained one, where it lies."""
        weight = self.exact[name] if name in self.exact else self.compact[name]
        assert isinstance(weight, Tensor)
        return weight

    def _terms(
        self, space: DirectionSpace, keys: DirectionKeys, coefficients: Array
    ) -> Callable[[str], Summable]:
        """Entries are applied to each tensor where it lies."""
        devices = {name: self.exact[name].device for name in space.names}
        return space.terms_by_tensor(keys, coefficients, devices)

    def _write_each(self, write: Callable[[str], None], names: Iterable[str]) -> None:
        def whole(name: str) -> None:
            write(name)
            self.written(name)

        largest_first = sorted(names, key=lambda name: -self._tensor(name).numel())
        spread(whole, largest_first, self.hardware.workers)


def _float32(factor: float) -> float:
    """PyTorch raises for a finite factor beyond float32. As infinity, it shows as divergence."""
    return factor if abs(factor) < torch.finfo(torch.float32).max else factor * torch.inf
