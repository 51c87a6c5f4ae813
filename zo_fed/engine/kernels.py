"""The fastest matrix product of the machine, with the activation fused where it can be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

# The precisions in which oneDNN's fused product is used. With AVX2 alone it is a fifth slower than
# the default BLAS, and with GELU half as fast.
_ONEDNN: set[torch.dtype] = set()
if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_f"):
    _ONEDNN.add(torch.float32)
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        _ONEDNN.add(torch.bfloat16)


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Tensor], Tensor]  # may overwrite its input
    onednn: str
    algorithm: str = ""


IDENTITY = Activation(lambda x: x, "none")
_GELU_TANH = Activation(partial(functional.gelu, approximate="tanh"), "gelu", "tanh")
# By their names in a Transformers config.
ACTIVATIONS = {
    "relu": Activation(torch.relu_, "relu"),
    "silu": Activation(partial(functional.silu, inplace=True), "swish"),
    "gelu": Activation(functional.gelu, "gelu", "none"),
    "gelu_new": _GELU_TANH,
    "gelu_pytorch_tanh": _GELU_TANH,
}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = IDENTITY
) -> Tensor:
    """activation(x weight^T + bias), all in one dtype."""
    if x.is_cpu and x.dtype in _ONEDNN:
        # In float32, over twice as fast as the default BLAS on AMD processors.
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, weight, bias, activation.onednn, [], activation.algorithm
        )
        return product
    return activation.apply(functional.linear(x, weight, bias))
