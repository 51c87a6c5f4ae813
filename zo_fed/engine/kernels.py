"""The fastest matrix product of the machine, with the activation fused where it can be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from zo_fed.engine import cpu_features

# The precisions in which oneDNN's fused product is used. With AVX2 alone it is a fifth slower than
# the default BLAS, and with GELU half as fast.
_ONEDNN = {
    torch.float32: cpu_features.AVX512,
    torch.bfloat16: cpu_features.AVX512 and cpu_features.BFLOAT16,
}
# Entries of a weight that are converted to another precision at once.
_MOST_CONVERTED = 2**23


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Tensor], Tensor]  # may overwrite its input
    onednn: str
    algorithm: str = ""


def _gelu_tanh(x: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # The same function through a sigmoid, which takes a CPU under half the time of tanh.
    slope = (8 / torch.pi) ** 0.5
    inner = (x * x).mul_(0.044715 * slope).add_(slope)
    return x.mul_(inner.mul_(x).sigmoid_())


IDENTITY = Activation(lambda x: x, "none")
_GELU_TANH = Activation(_gelu_tanh, "gelu", "tanh")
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
    if x.is_cpu and _ONEDNN.get(x.dtype):
        # In float32, over twice as fast as the default BLAS on AMD processors.
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, weight, bias, activation.onednn, [], activation.algorithm
        )
        return product
    return activation.apply(functional.linear(x, weight, bias))


def converting_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = IDENTITY
) -> Tensor:
    """The same for a weight of another dtype, of which no large copy is made."""
    if weight.dtype == x.dtype or weight.numel() <= _MOST_CONVERTED:
        return linear(x, weight.to(x.dtype), bias, activation)
    parts = weight.split(max(1, _MOST_CONVERTED // weight.shape[1]))
    y = torch.cat([linear(x, part.to(x.dtype)) for part in parts], -1)
    return activation.apply(y if bias is None else y.add_(bias))
