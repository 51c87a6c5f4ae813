"""Prefix tuning from PEFT: trained keys and values that stand before the text in every block."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from zo_fed.errors import InputError, first_line
from zo_fed.models.options import ModelOptions
from zo_fed.zo.addresses import keys


class _OnHostInFloat32(TorchFunctionMode):
    """One tensor at a time, so that the result is the same for every device and precision."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def converted(x: Tensor) -> Tensor:
            return x.cpu().float() if x.is_floating_point() else x.cpu()

        args, kwargs = tree_map_only(Tensor, converted, (args, kwargs or {}))
        return function(*args, **kwargs)


def add_prefix(model: PreTrainedModel, options: ModelOptions, kind: str) -> Any:
    """A PEFT model around it. As in MeZO, a prefix starts as the activations of random tokens."""
    import peft  # takes a second

    if kind != "causal":
        raise InputError(
            f"--prefix-tokens is for causal models, and this one is {kind}; try --lora"
        )
    count, vocabulary = options.prefix_tokens or 0, model.config.get_text_config().vocab_size
    tokens = torch.tensor([[int(key) % vocabulary for key in keys(count, options.seed, "prefix")]])
    try:
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=count)
        with torch.no_grad(), _OnHostInFloat32():
            cache = next(v for v in model(tokens, use_cache=True).values() if hasattr(v, "layers"))
        adapted: Any = peft.get_peft_model(model, config)
        # Each is [1, heads, tokens, head width].
        parts = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        prefix = adapted.prompt_encoder["default"].embedding.weight
        prefix.data = torch.cat(parts, 1)[0].transpose(0, 1).reshape(prefix.shape)
    except (ValueError, RuntimeError, TypeError, AttributeError, StopIteration) as error:
        raise InputError(
            f'--prefix-tokens: the architecture "{model.config.model_type}" does not have the same '
            f"keys and values in every block, as PEFT needs ({first_line(error)})"
        ) from None
    return adapted.requires_grad_(False).eval()
