"""A run's change to its base model, as a LoRA adapter that computes the same."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zo_fed.engine.architectures import blocks_of
from zo_fed.errors import InputError
from zo_fed.models.lora import TASK_TYPES

# Of a weight's size. A part of the change that is smaller is float32's rounding.
_ROUNDING = 1e-6


def as_adapter(base: PreTrainedModel, trained: Mapping[str, Tensor], kind: str) -> Any:
    """`base`, wrapped in a PEFT model. Each changed matrix gets the rank that its change has."""
    import peft  # takes a second

    in_blocks = {module for block in blocks_of(base) for module in block.modules()}
    factors = {}
    for name, weight in base.named_parameters():
        if weight.equal(new := trained[name].to(weight.device).view_as(weight)):
            continue
        layer = base.get_submodule(path := name.rpartition(".")[0])
        if not (isinstance(layer, nn.Linear | Conv1D) and layer in in_blocks and weight.dim() == 2):
            raise InputError(f"--adapter: the run has changed {name}, which LoRA cannot express")
        change = (new - weight).T if isinstance(layer, Conv1D) else new - weight
        factors[path] = _factored(change, _ROUNDING * weight.norm().item())
    if not factors:
        raise InputError("--adapter: this round has the base model's weights")

    ranks = {path: len(down) for path, (_, down) in factors.items()}
    config = peft.LoraConfig(
        task_type=TASK_TYPES.get(kind),
        target_modules=list(factors),
        rank_pattern=ranks,
        alpha_pattern=ranks,
        fan_in_fan_out=isinstance(base.get_submodule(next(iter(factors))), Conv1D),
    )
    adapted = peft.get_peft_model(base, config)
    for path, (up, down) in factors.items():
        base.get_parameter(f"{path}.lora_B.default.weight").data.copy_(up)
        base.get_parameter(f"{path}.lora_A.default.weight").data.copy_(down)
    return adapted.requires_grad_(False).eval()


def _factored(change: Tensor, negligible: float) -> tuple[Tensor, Tensor]:
    """`[out, rank]` and `[rank, in]`, whose product is within `negligible` of the change."""
    left, sizes, right = torch.linalg.svd(change, full_matrices=False)
    rest = sizes.flip(0).square().cumsum(0).sqrt()
    rank = max(1, int((rest > negligible).sum()))
    return left[:, :rank] * sizes[:rank].sqrt(), sizes[:rank, None].sqrt() * right[:rank]
