"""Which tensors are trained."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zo_fed.engine.architectures import (
    KEY_VALUE_PRODUCTS,
    blocks_of,
    is_output_product,
    last_linear,
)
from zo_fed.engine.storage import is_adapter
from zo_fed.errors import InputError
from zo_fed.models.kinds import CLASSIFIERS, head_parameters
from zo_fed.models.options import ModelOptions


def of_pretrained(model: Any, options: ModelOptions, kind: str, default: str) -> dict[str, Tensor]:
    """`default` is a family's choice of tensors, for where --trainable makes none."""
    if default == "upper-outputs":
        last = [last_linear(model)[1]] if kind in CLASSIFIERS else []
        chosen = matching(model, options.trainable)
        if options.trainable is None:
            chosen = upper_outputs(model) | {
                n: t for n, t in chosen.items() if last and t is last[0].weight
            }
        return linear_weights(chosen, [*blocks_of(model), *last])
    if options.trainable is None and default == "upper-matrices":
        return upper_matrices(model)
    if not (options.lora or options.prefix_tokens):
        return matching(model, options.trainable)
    head = head_parameters(model) if kind in CLASSIFIERS else set()
    return matching(model, options.trainable, lambda name: is_adapter(name) or name in head)


def matching(
    model: nn.Module, patterns: str | None, among: Callable[[str], bool] | None = None
) -> dict[str, Tensor]:
    """The tensors that comma-separated patterns choose, in order; `!` takes some out again.

    A pattern matches whole parts of a name: `layers.1` is not found in `layers.10.fc1.weight`.
    """
    # A tied tensor answers to each of its names.
    free = {tensor for name, tensor in model.named_parameters() if not among or among(name)}
    names = {n: t for n, t in model.named_parameters(remove_duplicate=False) if t in free}
    if not names:
        raise InputError("the model has no parameter that requires a gradient")
    patterns = "*" if patterns is None else patterns
    listed = [pattern.strip() for pattern in patterns.split(",") if pattern.strip()]
    chosen = set(names.values()) if listed and listed[0].startswith("!") else set()
    for pattern in listed:
        glob = f"*.{pattern.removeprefix('!').strip('.')}.*"
        found = {tensor for name, tensor in names.items() if fnmatchcase(f".{name}.", glob)}
        if not found:
            sample = list(names)[len(names) // 2]
            raise InputError(f'--trainable: "{pattern}" matches no tensor; one is named {sample}')
        chosen = chosen - found if pattern.startswith("!") else chosen | found
    if not chosen:
        raise InputError(f'--trainable: "{patterns}" leaves nothing to train')
    return {name: tensor for name, tensor in model.named_parameters() if tensor in chosen}


def upper_matrices(model: PreTrainedModel) -> dict[str, Tensor]:
    """In the upper half of the blocks, the matrices that make no keys or values."""
    blocks = blocks_of(model)
    upper = {tensor for block in blocks[len(blocks) // 2 :] for tensor in block.parameters()}
    return {
        name: tensor
        for name, tensor in model.named_parameters()
        if tensor in upper and tensor.dim() > 1 and name.split(".")[-2] not in KEY_VALUE_PRODUCTS
    }


def upper_outputs(model: PreTrainedModel) -> dict[str, Tensor]:
    """Of those, the last matrix of each attention and of each MLP, if their names tell.

    An expert is left out, since it sees only some of the tokens.
    """
    matrices = {name: t for name, t in upper_matrices(model).items() if ".experts." not in name}
    outputs = {n: t for n, t in matrices.items() if is_output_product(n.rpartition(".")[0])}
    return outputs or matrices


def linear_weights(tensors: dict[str, Tensor], within: Iterable[nn.Module]) -> dict[str, Tensor]:
    """Those of the tensors that are the matrices of linear layers in these modules."""
    layers = [each for module in within for each in module.modules()]
    weights = {layer.weight for layer in layers if isinstance(layer, nn.Linear | Conv1D)}
    # PyTorch's attention uses this one's weight without calling it, so it cannot be probed.
    weights -= {each.out_proj.weight for each in layers if isinstance(each, nn.MultiheadAttention)}
    if not (chosen := {name: tensor for name, tensor in tensors.items() if tensor in weights}):
        raise InputError(
            "this method trains the matrices of linear layers (in a language model, those of its "
            "blocks), and the model or --trainable leaves it none"
        )
    return chosen
