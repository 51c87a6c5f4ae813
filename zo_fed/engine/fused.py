"""Triton kernels that read dense directions straight from their table: `--fused-kernels`.

zo/noise.py says how a matrix is cut into blocks, each a window of the table times a factor.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zo_fed.zo.directions import DirectionSpace, DrawnTerms
from zo_fed.zo.update import Combination

# A product's tile, as tokens, outputs and inputs; and the entries of an elementwise program.
TILE, SPAN = (128, 128, 32), 1024
# With more, the FFT of zo/noise.py is cheaper.
_MOST_TERMS = 64
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _noise(table, offsets, factors, rows, columns, mask, rows_each, width):
    """One probe's values at these entries. `offsets` and `factors` point at its first block."""
    blocks = rows // rows_each
    starts = tl.load(offsets + blocks) + rows % rows_each * width
    return tl.load(table + starts + columns, mask, 0.0) * tl.load(factors + blocks)


@triton.jit
def product_kernel(
    x,
    weight,
    biases,
    y,
    table,
    offsets,
    factors,
    all_blocks,
    rows_each,
    tokens,
    outputs,
    inputs,
    bias_stride,
    has_bias: tl.constexpr,
    transposed: tl.constexpr,
    relu: tl.constexpr,
    dtype: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
):
    copy = tl.program_id(2).to(tl.int64)
    offsets, factors = offsets + copy * all_blocks, factors + copy * all_blocks
    t = (tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens))[:, None]
    o = (tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs))[None, :]
    x_rows = x + (copy * tokens + t) * inputs
    total = tl.zeros((tile_tokens, tile_outputs), tl.float32)
    for first in range(0, inputs, tile_inputs):
        i = first + tl.arange(0, tile_inputs)
        left = tl.load(x_rows + i[None, :], (t < tokens) & (i[None, :] < inputs), 0.0)
        inside = (i[:, None] < inputs) & (o < outputs)
        if transposed:
            rows, columns, width = tl.minimum(i[:, None], inputs - 1), o, outputs
        else:
            rows, columns, width = tl.minimum(o, outputs - 1), i[:, None], inputs
        right = tl.load(weight + rows.to(tl.int64) * width + columns, inside, 0.0).to(tl.float32)
        right += _noise(table, offsets, factors, rows, columns, inside, rows_each, width)
        total = tl.dot(left.to(dtype), right.to(dtype), total, input_precision="ieee")
    if has_bias:
        total += tl.load(biases + copy * bias_stride + o, o < outputs, 0.0)
    if relu:
        total = tl.where(total < 0, 0.0, total)  # unlike a maximum, it keeps a NaN
    tl.store(y + (copy * tokens + t) * outputs + o, total, (t < tokens) & (o < outputs))


@triton.jit
def rows_kernel(
    base,
    numbers,
    y,
    table,
    offsets,
    factors,
    all_blocks,
    rows_each,
    size,
    width,
    has_numbers: tl.constexpr,
    span: tl.constexpr,
):
    copy = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0).to(tl.int64) * span + tl.arange(0, span)
    inside = at < size
    rows = tl.minimum(at, size - 1) // width
    if has_numbers:
        rows = tl.load(numbers + rows)
    offsets, factors = offsets + copy * all_blocks, factors + copy * all_blocks
    values = _noise(table, offsets, factors, rows, at % width, inside, rows_each, width)
    tl.store(y + copy * size + at, values + tl.load(base + at, inside).to(tl.float32), inside)


@triton.jit
def update_kernel(
    addresses, lengths, table, offsets, factors, all_blocks, terms, decay, span: tl.constexpr
):
    block, first = tl.program_id(1), tl.program_id(0) * span
    length = tl.load(lengths + block)
    if first < length:
        at = first + tl.arange(0, span)
        pointers = tl.load(addresses + block).to(tl.pointer_type(tl.float32)) + at
        weights = tl.load(pointers, at < length)
        change = weights * decay
        for term in range(terms):
            own = term * all_blocks + block
            window = table + tl.load(offsets + own) + at
            change += tl.load(window, at < length) * tl.load(factors + own)
        tl.store(pointers, weights + change, at < length)


def probed_product(
    x: Tensor,
    weight: Tensor,
    biases: Tensor | None,
    probes: DrawnTerms,
    name: str,
    *,
    transposed: bool,
    relu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """From `[copies, tokens, in]` to `[copies, tokens, out]`, each copy under its own probe."""
    (copies, tokens, inputs), outputs = x.shape, weight.shape[int(transposed)]
    y = x.new_empty(copies, tokens, outputs)
    launch(
        product_kernel,
        (triton.cdiv(tokens, TILE[0]), triton.cdiv(outputs, TILE[1]), copies),
        *(x.contiguous(), weight.contiguous(), biases, y, *_windows(probes, name)),
        *(tokens, outputs, inputs, outputs if biases is not None and len(biases) > 1 else 0),
        *(biases is not None, transposed, relu, _DTYPES[dtype], *TILE),
        num_warps=8,
    )
    return y


def probed_rows(base: Tensor, numbers: Tensor | None, probes: DrawnTerms, name: str) -> Tensor:
    """`base` holds the rows of these numbers, or all. Returns `[probes, rows, width]`."""
    y = base.new_empty(len(probes), *base.shape, dtype=torch.float32)
    launch(
        rows_kernel,
        (triton.cdiv(base.numel(), SPAN), len(probes)),
        *(base.contiguous(), None if numbers is None else numbers.contiguous(), y),
        *(*_windows(probes, name), base.numel(), base.shape[1], numbers is not None, SPAN),
    )
    return y


def can_add(space: DirectionSpace, change: Combination) -> bool:
    return not (space.factored or space.preconditioner) and len(change.keys) <= _MOST_TERMS


def add_terms(weights: Mapping[str, Tensor], terms: DrawnTerms, change: Combination) -> None:
    """The whole change, to all float32 tensors, in one launch."""
    draw, addresses, lengths = terms.draw, [], []
    for name, blocks in draw.noise.blocks.items():
        for _, rows in blocks:
            addresses.append(weights[name].data_ptr() + 4 * rows.start * blocks.width)
            lengths.append((rows.stop - rows.start) * blocks.width)
    jobs = torch.tensor([addresses, lengths]).to(draw.offsets.device, non_blocking=True)
    launch(
        update_kernel,
        (triton.cdiv(max(lengths), SPAN), len(lengths)),
        *(*jobs, draw.noise.table, draw.offsets, draw.factors),
        *(len(lengths), len(terms), change.of_weights, SPAN),
    )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
    """Every launch goes through here, so that it can be counted, or compiled without a GPU."""
    kernel[grid](*arguments, **options)


def _windows(probes: DrawnTerms, name: str) -> tuple[Tensor, Tensor, Tensor, int, int]:
    draw, blocks = probes.draw, probes.draw.noise.blocks[name]
    offsets, factors = (values[:, blocks.first :] for values in (draw.offsets, draw.factors))
    return draw.noise.table, offsets, factors, draw.offsets.shape[1], blocks.rows_each
