"""A linear layer's output under every probe, in the cheapest way that the probes allow."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import IDENTITY, Activation, converting_linear, linear
from zo_fed.engine.overlay import Overlay


@dataclass(frozen=True)
class Product:
    weight: str
    bias: str | None = None
    transposed: bool = False  # stored as [in, out], as GPT-2's are
    activation: Activation = IDENTITY
    stage: int = 0
    reads_only: bool = False  # matters only at the tokens that the loss reads
    joins_stream: bool = False  # its output is added to the block's hidden states as it is
    in_float32: bool = False  # whatever the precision of the others

    def oriented(self, weight: Tensor) -> Tensor:
        """As `[..., out, in]`."""
        return weight.mT if self.transposed else weight


def multiply(product: Product, x: Tensor, overlay: Overlay, hardware: Hardware) -> Tensor:
    """From `[copies, tokens, in]` to `[copies, tokens, out]`, both in float32."""
    hardware = hardware.in_float32() if product.in_float32 and hardware.rounds else hardware
    probes = overlay.probing(product.weight)
    if probes is None or product.weight in probes.factored:
        return _shared(product, x, overlay, hardware)
    if hardware.fused and product.weight not in probes.preconditioner:
        return _fused(product, x, overlay, hardware.dtype)
    return (_batched if hardware.batched else _in_turn)(product, x, overlay, hardware.dtype)


def _shared(product: Product, x: Tensor, overlay: Overlay, hardware: Hardware) -> Tensor:
    """One product with the base weights for all copies, then each probe's low-rank correction."""
    probes, bias_probes = overlay.probing(product.weight), overlay.probing(product.bias)
    if probes is None and bias_probes is None:
        return _with_base(product, x, overlay, hardware)

    inputs, outputs = [], []  # [copies, tokens, rank] and [copies, rank, out]
    if probes is not None:
        u, v = probes.factors(product.weight)[:: -1 if product.transposed else 1]
        inputs.append(x @ v)
        outputs.append(u.mT)
    if bias_probes is not None and product.bias:
        inputs.append(torch.ones_like(x[..., :1]))
        outputs.append(bias_probes.each(product.bias))
    y = _with_base(replace(product, activation=IDENTITY), x, overlay, hardware)
    return product.activation.apply(y.baddbmm_(torch.cat(inputs, 2), torch.cat(outputs, 1)))


def _with_base(product: Product, x: Tensor, overlay: Overlay, hardware: Hardware) -> Tensor:
    """A slope is a small difference between copies, which rounding each copy would drown.

    So below float32, the first copy is multiplied whole, and of the others their difference from
    it. The first's rounding is then common to all, and the rest is relative to the difference.
    """
    bias = overlay.base(product.bias)[0] if product.bias else None
    if hardware.int8 and not overlay.moves(product.weight):
        matrix = overlay.weights.in_int8(product.weight)
        return product.activation.apply(matrix.times(x, bias))
    dtype = hardware.dtype
    weight = product.oriented(overlay.base(product.weight))
    if dtype == torch.float32 or len(x) == 1:
        bias = None if bias is None else bias.to(dtype)
        return converting_linear(x.to(dtype), weight, bias, product.activation).float()
    differences, scales = x[1:] - x[0], None
    if dtype == torch.float16:  # in which small differences would underflow
        scales = differences.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
        differences /= scales
    rows = torch.empty_like(x, dtype=dtype)
    rows[0], rows[1:] = x[0], differences
    y = converting_linear(rows, weight).float()
    if bias is not None:
        y[0] += bias
    (y[1:] if scales is None else y[1:].mul_(scales)).add_(y[0])
    return product.activation.apply(y)


def _in_turn(product: Product, x: Tensor, overlay: Overlay, dtype: torch.dtype) -> Tensor:
    """Form each probe's weights in one buffer, which stays in cache for its product."""
    assert overlay.probes is not None
    probes, base = overlay.probes, overlay.base(product.weight)
    buffer = torch.empty_like(base, dtype=dtype)
    biases = overlay.copies(product.bias).to(dtype).expand(len(x), 1, -1) if product.bias else None

    def output(copy: int) -> Tensor:
        probed = probes.added(product.weight, copy, base, buffer)
        bias = None if biases is None else biases[copy, 0]
        return linear(x[copy].to(dtype), product.oriented(probed), bias, product.activation)

    if len(x) == 1:
        return output(0).float()[None]
    y = x.new_empty(*x.shape[:2], len(product.oriented(base)))
    for copy in range(len(x)):
        y[copy] = output(copy)
    return y


def _fused(product: Product, x: Tensor, overlay: Overlay, dtype: torch.dtype) -> Tensor:
    """Form each probe's weights inside the product, where they never reach memory."""
    from zo_fed.engine import fused

    assert overlay.probes is not None
    biases = overlay.copies(product.bias) if product.bias else None
    relu = product.activation.onednn == "relu"
    y = fused.probed_product(
        *(x, overlay.base(product.weight), biases, overlay.probes, product.weight),
        transposed=product.transposed,
        relu=relu,
        dtype=dtype,
    )
    return y if relu else product.activation.apply(y)


def _batched(product: Product, x: Tensor, overlay: Overlay, dtype: torch.dtype) -> Tensor:
    """Form all probes' weights at once, for one batched product."""
    weights = product.oriented(overlay.copies(product.weight).to(dtype))
    y = torch.bmm(x.to(dtype), weights.mT)
    return product.activation.apply(y + overlay.copies(product.bias) if product.bias else y.float())
