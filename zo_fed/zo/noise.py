"""Named matrices of noise, read from a table at seeded offsets.

A matrix is cut into blocks of whole rows, each no longer than the table. For one key, a block is
a window of the table times a sign; offset and sign follow from the key, the matrix's name and the
block's number. So noise costs one read from cache, and any rows can be had without the rest.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zo_fed.errors import InputError
from zo_fed.zo.addresses import Keys, keys, scramble

Rows = Tensor | slice | None

# Summing a block's windows one by one costs a call each, which dominates below this length.
_SHORT_BLOCK = 2**15
# Values read, above which one FFT is cheaper than gathering windows, or than adding them in turn.
_FFT_BEATS_GATHER = 2**24
_FFT_BEATS_LOOP = 2**27
# The same, against taking dot products in turn.
_FFT_BEATS_DOTS = 2**29


@dataclass(frozen=True)
class Blocks:
    """How one `[rows, width]` matrix is cut, and the number of its first block among all."""

    rows: int
    width: int
    rows_each: int
    first: int

    def __iter__(self) -> Iterator[tuple[int, slice]]:
        for number, start in enumerate(range(0, self.rows, self.rows_each), self.first):
            yield number, slice(start, min(start + self.rows_each, self.rows))


class Noise:
    """A table on a device, and the blocks of the matrices that are read from it."""

    def __init__(
        self, table: NDArray[np.float32], shapes: dict[str, tuple[int, int]], device: torch.device
    ) -> None:
        self.period = len(table)
        # Twice over, so that a window which wraps around is still one slice.
        self.table = torch.from_numpy(table).repeat(2).to(device)
        self.blocks: dict[str, Blocks] = {}
        salts: list[int] = []
        for name, (rows, width) in shapes.items():
            if width > self.period:
                raise InputError(f"{name} has rows of {width:,}, longer than the directions' table")
            self.blocks[name] = blocks = Blocks(rows, width, self.period // width, len(salts))
            salts += keys(-(-rows // blocks.rows_each), "blocks", name).tolist()
        self._salts = np.array(salts, dtype=np.uint64)

    def part(self, names: Sequence[str]) -> "Noise":
        """Of these matrices alone, which follow one another."""
        part, first = copy.copy(self), self.blocks[names[0]].first
        part._spectrum = self._spectrum
        part.blocks = {
            n: replace(self.blocks[n], first=self.blocks[n].first - first) for n in names
        }
        part._salts = self._salts[first:][: sum(len(list(own)) for own in part.blocks.values())]
        return part

    def draw(self, keys: Keys, coefficients: NDArray[np.floating]) -> "Draw":
        """Noise for each key, times its coefficient. Both are `[terms, blocks]`."""
        bits = scramble(keys ^ self._salts)
        offsets = ((bits >> np.uint64(1)) % np.uint64(self.period)).astype(np.int64)
        with np.errstate(over="ignore"):  # which shows as divergence
            factors = np.where(bits & np.uint64(1), -coefficients, coefficients).astype(np.float32)
        device = self.table.device
        return Draw(
            self,
            torch.from_numpy(offsets).to(device, non_blocking=True),
            torch.from_numpy(factors).to(device, non_blocking=True),
        )

    def correlate(self, offsets: Tensor, factors: Tensor, length: int) -> Tensor:
        """The weighted sum of any number of windows, for the price of one FFT."""
        impulses = self.table.new_zeros(self._spectrum[0]).index_add_(0, offsets, factors)
        return self.window_dots(impulses)[:length]

    def window_dots(self, values: Tensor) -> Tensor:
        """The dot product of `values` with the window at every offset, by one FFT."""
        size, spectrum = self._spectrum
        dots: Tensor = torch.fft.irfft(torch.fft.rfft(values, size).conj() * spectrum, size)
        return dots

    @cached_property
    def _spectrum(self) -> tuple[int, Tensor]:
        # A power of two is fast. It is either the period, or long enough that nothing wraps.
        size = self.period if self.period.bit_count() == 1 else 2 << self.period.bit_length()
        return size, torch.fft.rfft(self.table[:size], size)


@dataclass(frozen=True)
class Draw:
    """Noise for some keys: an offset and a signed coefficient each, as `[keys, blocks]`."""

    noise: Noise
    offsets: Tensor
    factors: Tensor

    def each(self, name: str, rows: Rows = None) -> Tensor:
        """A matrix, or some of its rows, for each key: `[keys, rows, width]`."""
        blocks, table = self.noise.blocks[name], self.noise.table
        if rows is None:
            rows = slice(0, blocks.rows)
        if isinstance(rows, slice):
            if rows.stop <= blocks.rows_each:  # one window
                windows = table[rows.start * blocks.width :].unfold(
                    0, (rows.stop - rows.start) * blocks.width, 1
                )
                values = windows[self.offsets[:, blocks.first]].mul_(
                    self.factors[:, blocks.first, None]
                )
                return values.view(len(values), -1, blocks.width)
            rows = torch.arange(rows.start, rows.stop, device=table.device)
        numbers = blocks.first + rows // blocks.rows_each
        starts = self.offsets[:, numbers] + rows % blocks.rows_each * blocks.width
        return table.unfold(0, blocks.width, 1)[starts].mul_(self.factors[:, numbers, None])

    def added(
        self, name: str, index: int, base: Tensor, buffer: Tensor, diagonal: Tensor | None
    ) -> Tensor:
        """`base` plus one key's matrix times `diagonal`, formed in `buffer` in one sweep."""
        offsets, factors = self._on_host
        blocks = self.noise.blocks[name]
        if not factors[index, blocks.first] and base.dtype == buffer.dtype:
            return base
        for number, rows in blocks:
            part, offset = base[rows], offsets[index, number]
            window = self.noise.table[offset : offset + part.numel()].view_as(part)
            factor = float(factors[index, number])
            if diagonal is None:
                torch.add(part, window, alpha=factor, out=buffer[rows])
            else:
                torch.addcmul(part, window, diagonal[rows], value=factor, out=buffer[rows])
        return buffer

    def dots(self, name: str, matrix: Tensor) -> Tensor:
        """The dot product of each key's matrix with another: `[keys]`."""
        dots, table = self.factors.new_zeros(len(self.factors)), self.noise.table
        for number, rows in self.noise.blocks[name]:
            part, offsets = matrix[rows].flatten(), self._on_host[0][:, number]
            if len(offsets) * len(part) > _FFT_BEATS_DOTS:
                each = self.noise.window_dots(part)[self.offsets[:, number]]
            else:
                # As matrices of one row: on some CPUs, PyTorch's dot is 25 times slower.
                each = torch.cat([table[None, at : at + len(part)].mv(part) for at in offsets])
            dots.addcmul_(each, self.factors[:, number])
        return dots

    def sums(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """The sum of a matrix over all keys, block by block, as (rows, `[rows, width]`)."""
        blocks = self.noise.blocks[name]
        for number, rows in blocks:
            length = (rows.stop - rows.start) * blocks.width
            yield rows, self._sum(number, length).view(-1, blocks.width)

    def _sum(self, number: int, length: int) -> Tensor:
        table, work = self.noise.table, len(self.offsets) * length
        gather = length < _SHORT_BLOCK or table.device.type != "cpu"
        if work > (_FFT_BEATS_GATHER if gather else _FFT_BEATS_LOOP):
            return self.noise.correlate(self.offsets[:, number], self.factors[:, number], length)
        if gather:
            return self.factors[:, number] @ table.unfold(0, length, 1)[self.offsets[:, number]]
        offsets, factors = (values[:, number].tolist() for values in self._on_host)
        total: Tensor = table[offsets[0] : offsets[0] + length] * factors[0]
        for offset, factor in zip(offsets[1:], factors[1:], strict=True):
            total.add_(table[offset : offset + length], alpha=factor)
        return total

    @cached_property
    def _on_host(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        return self.offsets.cpu().numpy(), self.factors.cpu().numpy()
