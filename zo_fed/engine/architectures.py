"""The architectures that the engine runs, and where their parts are.

Packing is right only where attention is the one thing that mixes tokens. That cannot be read off
a model, so the list is closed: each entry passes the oracle test against Transformers' forward.
"""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from zo_fed.errors import InputError

SUPPORTED = (
    "gemma",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)

# The products that make keys and values. Every other product of the last block matters only at
# the positions that the loss reads.
KEY_VALUE_PRODUCTS = ("k_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value")
# The last products of a block's attention and of its MLP.
OUTPUT_PRODUCTS = ("o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h")
# The architectures that normalise the outputs of those, before adding them to the hidden states.
NORMALISING_OUTPUTS = ("gemma3_text", "olmo2")
# Sibling modules of which the second is only ever applied to the output of the first.
PRODUCT_AND_ACTIVATION = {
    "fc1": "activation_fn",
    "c_fc": "act",
    "dense_h_to_4h": "act",
    "gate_proj": "act_fn",
}
_UNSUPPORTED_SETTINGS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "quantization_config",
    "use_bidirectional_attention",
)


def check_supported(config: PreTrainedConfig) -> None:
    if config.model_type not in SUPPORTED:
        raise InputError(
            f'the architecture "{config.model_type}" is not supported; '
            f"these are: {', '.join(SUPPORTED)}"
        )
    for setting in _UNSUPPORTED_SETTINGS:
        if getattr(config, setting, None):
            raise InputError(f'"{config.model_type}" with {setting} is not supported')


def longest_prompt(config: PreTrainedConfig) -> int:
    """Past its original length, LongRoPE changes every position in the batch, packed or not."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # Gemma 3 has parameters for each type of layer
        if isinstance(own, dict) and own.get("rope_type") == "longrope":
            return int(own["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    return list(next(module for module in model.modules() if isinstance(module, nn.ModuleList)))


def stages_of(model: PreTrainedModel) -> dict[nn.Module, int]:
    """When each module runs: its block's number, 0 below the blocks, their count above them."""
    blocks = blocks_of(model)
    stages = {
        module: 0
        if isinstance(module, nn.Embedding) or name.endswith("project_in")
        else len(blocks)
        for name, module in model.named_modules()
    }
    return stages | {module: n for n, block in enumerate(blocks) for module in block.modules()}
