"""LoRA adapters from PEFT, whose first values follow from the run's seed."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zo_fed.engine.architectures import blocks_of
from zo_fed.errors import InputError, first_line
from zo_fed.models.kinds import head_parameters
from zo_fed.models.options import ModelOptions
from zo_fed.zo.addresses import uniform

# Queries and values, under each architecture's names. PEFT's own table lacks Granite, OLMo 2,
# Phi-3 and SmolLM3.
_DEFAULT_TARGETS = {"q_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value"}
_DEFAULT_TARGETS |= {"query", "value", "q_lin", "v_lin", "q", "v", "Wqkv", "in_proj"}
TASK_TYPES = {"causal": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


def has_adapter(model: nn.Module) -> bool:
    """Transformers attaches the adapter that it finds in a folder beside the whole weights."""
    return hasattr(model, "peft_config")


def attach_adapter(model: PreTrainedModel, name: str) -> None:
    import peft

    peft.PeftModel.from_pretrained(model, name, torch_device="cpu")


def merge_adapters(model: PreTrainedModel) -> PreTrainedModel:
    """Turn `model` itself into a plain model that computes the same."""
    if not has_adapter(model):
        return model
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    def merge_below(parent: nn.Module) -> None:
        for name, module in parent.named_children():
            merge_below(module)
            if isinstance(module, AuxiliaryTrainingWrapper):  # a layer that is replaced whole
                setattr(parent, name, module.unload_and_optionally_merge_module(True, False, None))
            elif isinstance(module, BaseTunerLayer):
                layer: Any = module.get_base_layer()
                layer.weight = nn.Parameter(layer.weight.clone())  # a tied weight must not follow
                module.merge()
                setattr(parent, name, layer)

    merge_below(model)
    if (head := model.get_output_embeddings()) is not None:
        model.config.tie_word_embeddings = model.get_input_embeddings().weight is head.weight
    # Otherwise `save_pretrained` writes an adapter and nothing else.
    del model.peft_config
    model._hf_peft_config_loaded = False
    vars(model).pop("_weight_conversions", None)  # or it gives every weight the adapter's prefix
    return model.requires_grad_(False)


def adapt(model: PreTrainedModel, options: ModelOptions, kind: str) -> Any:
    """Put adapters into `model` itself. Returns the PEFT model around it."""
    import peft  # takes a second

    inside = (named for block in blocks_of(model) for named in block.named_modules())
    layers = {name.split(".")[-1] for name, each in inside if isinstance(each, nn.Linear | Conv1D)}
    targets = layers if options.lora_targets == "all-linear" else layers & _DEFAULT_TARGETS
    if options.lora_targets not in (None, "all-linear"):
        targets = {name.strip() for name in str(options.lora_targets).split(",")}
        if unknown := sorted(targets - layers):
            raise InputError(
                f'--lora-targets: "{unknown[0]}" is not one of {", ".join(sorted(layers))}, '
                "or all-linear"
            )
    if not targets:
        choices = f"choose among {', '.join(sorted(layers))} with --lora-targets"
        reason = choices if layers else "its blocks have no linear layer"
        raise InputError(
            f'--lora finds no queries and values in "{model.config.model_type}"; {reason}'
        )
    config = peft.LoraConfig(
        task_type=TASK_TYPES.get(kind),
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        target_modules=sorted(targets),
        # A head's layer may have the name of one in the blocks.
        exclude_modules=[name.removesuffix(".weight") for name in head_parameters(model)] or None,
    )
    with warnings.catch_warnings(action="ignore"):  # that it has noticed GPT-2's transposed weights
        try:
            adapted = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"--lora: PEFT cannot adapt these layers: {first_line(error)}"
            ) from None
    for name, tensor in model.named_parameters():
        if ".lora_A." in name and not tensor.is_meta:  # PEFT's own distribution; B stays 0
            values = uniform(tensor.numel(), options.seed, "lora", name)
            tensor.data.copy_(
                torch.from_numpy(values * np.float32(tensor.shape[1] ** -0.5)).view_as(tensor)
            )
    return adapted.requires_grad_(False).eval()
