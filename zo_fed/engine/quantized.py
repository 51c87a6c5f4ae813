"""Matrices in one byte, or half a byte, an entry. Each is `[out, in]`."""

from typing import Any

import torch
from torch import Tensor

from zo_fed.engine import cpu_features
from zo_fed.errors import require

_TINY = torch.finfo(torch.float32).tiny
# Entries quantised at once, so that a large matrix needs no float32 copy.
_AT_ONCE = 2**20


class Int8Matrix:
    """Symmetric, with a scale for each output. oneDNN multiplies on a CPU, and cuBLAS on a GPU."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self.shape = weight.shape
        codes = torch.empty(self.shape, dtype=torch.int8, device=device)
        self._scales = torch.empty(len(weight), device=device)
        step = max(1, _AT_ONCE // weight.shape[1])
        for first in range(0, len(weight), step):
            rows = weight[first : first + step].to(device, torch.float32, copy=True)
            self._scales[first : first + step] = _round_rows(rows, 127)[:, 0]
            codes[first : first + step] = rows
        self._packed = device.type == "cpu" and cpu_features.INT8
        self._codes = torch.ops.onednn.qlinear_prepack(codes, None) if self._packed else codes
        # Without VNNI, a pair of products is summed in 16 bits, which 8-bit inputs would overflow.
        self._largest_input = 63 if self._packed and not cpu_features.VNNI else 127

    def dense(self, dtype: torch.dtype) -> Tensor:
        codes = self._codes.to_dense().T if self._packed else self._codes
        return (codes * self._scales[:, None]).to(dtype)

    def times(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """From `[copies, tokens, in]` to `[copies, tokens, out]`, in float32.

        The first copy is rounded, and so is what that left over, which makes 16 bits together.
        Of each other copy, only its difference from the first is rounded.
        """
        rows = x.new_empty(len(x) + 1, *x.shape[1:])
        first_scales = _round_rows(rows[0].copy_(x[0]), self._largest_input)
        torch.addcmul(x[0], rows[0], first_scales, value=-1, out=rows[1])
        torch.sub(x[1:], x[0], out=rows[2:])
        scales = _round_rows(rows[1:], self._largest_input)
        y = self._product(rows.to(torch.int8).flatten(0, 1)).unflatten(0, rows.shape[:2])
        y[1].mul_(scales[0]).addcmul_(y[0], first_scales)
        if bias is not None:
            y[1].add_(bias)
        y[2:].mul_(scales[1:]).add_(y[1])
        by_copy: Tensor = y[1:]
        return by_copy

    def _product(self, codes: Tensor) -> Tensor:
        if self._packed:  # oneDNN's fast kernels take unsigned inputs
            zero = self._largest_input + 1
            unsigned, zeros = codes.view(torch.uint8).add_(zero), torch.zeros(1, dtype=torch.long)
            product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
                *(unsigned, 1.0, zero, self._codes, self._scales, zeros, None),
                *(1.0, 0, torch.float32, "none", [], ""),
            )
            return product
        # cuBLAS needs over 16 rows, and sides that are multiples of 8.
        if codes.device.type != "cuda" or len(codes) <= 16 or any(n % 8 for n in self.shape):
            return codes.float() @ self.dense(torch.float32).T
        return torch._int_mm(codes, self._codes.T) * self._scales


class Nf4Matrix:
    """QLoRA's 4-bit NormalFloat, from bitsandbytes. It is unpacked for each product."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self.shape = weight.shape
        # On a CPU, its working memory is 70 bytes an entry. Each block of 64 stands by itself.
        parts = [
            _bitsandbytes().quantize_4bit(part.to(device), blocksize=64, quant_type="nf4")
            for part in weight.flatten().split(_AT_ONCE)
        ]
        self._codes, self._state = torch.cat([codes for codes, _ in parts]), parts[0][1]
        self._state.absmax = torch.cat([state.absmax for _, state in parts])
        self._state.shape = self.shape

    def dense(self, dtype: torch.dtype) -> Tensor:
        self._state.dtype = dtype
        weight: Tensor = _bitsandbytes().dequantize_4bit(self._codes, self._state)
        return weight.view(self.shape)


Quantized = Int8Matrix | Nf4Matrix
FORMATS: dict[str, type[Quantized]] = {"int8": Int8Matrix, "nf4": Nf4Matrix}


def _round_rows(rows: Tensor, largest: int) -> Tensor:
    """Scale each row to whole numbers of at most that size, in place. Returns its scale."""
    sizes = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    scales = sizes.div_(largest).clamp_(min=_TINY)
    rows.mul_(1 / scales).round_()
    return scales


def _bitsandbytes() -> Any:
    return require("bitsandbytes.functional", "nf4", "--model-dtype=nf4")
