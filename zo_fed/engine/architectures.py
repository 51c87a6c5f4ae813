"""Where a Transformers model's parts are, and which models the packed engine runs.

Packing is right only where attention is the one thing that mixes tokens. That cannot be read off
a model, so the lists are closed: each entry passes the oracle test against Transformers' forward.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

PACKED_DECODERS = (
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
PACKED_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")

# The products that make keys and values. Every other product of the last block matters only at
# the positions that the loss reads.
KEY_VALUE_PRODUCTS = (
    *("k_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value"),
    *("key", "value", "k_lin", "v_lin", "k", "v"),
)
# The last products of a block's attention and of its MLP.
_OUTPUT_PRODUCTS = (
    *("o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h"),
    *("out_lin", "lin2", "o", "wo", "Wo", "fc_out", "w2", "output_linear"),
)
# The architectures that normalise the outputs of those, before adding them to the hidden states.
NORMALISING_OUTPUTS = ("gemma3_text", "olmo2")
# Sibling modules of which the second is only ever applied to the output of the first.
PRODUCT_AND_ACTIVATION = {
    "fc1": "activation_fn",
    "c_fc": "act",
    "dense_h_to_4h": "act",
    "gate_proj": "act_fn",
    "dense": "intermediate_act_fn",
    "lin1": "activation",
}
_NOT_PACKED = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "chunk_size_feed_forward",
    "use_bidirectional_attention",
)
# For a model whose config sets no limit.
_ANY_LENGTH = 2**20


def can_pack(config: PreTrainedConfig, kind: str) -> bool:
    if any(getattr(config, setting, None) for setting in _NOT_PACKED):
        return False
    if kind == "causal":
        return config.model_type in PACKED_DECODERS
    return config.model_type in PACKED_ENCODERS and not getattr(config, "is_decoder", False)


def is_output_product(layer: str) -> bool:
    """From a linear layer's path. In BERT, the first product of an MLP is also `dense`."""
    return layer.rpartition(".")[2] in _OUTPUT_PRODUCTS and not layer.endswith("intermediate.dense")


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type.endswith("roberta") else 0


def longest_prompt(config: PreTrainedConfig) -> int:
    """Past its original length, LongRoPE changes every position in the batch, packed or not."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # Gemma 3 has parameters for each type of layer
        if isinstance(own, dict) and own.get("rope_type") == "longrope":
            return int(own["original_max_position_embeddings"])
    limit = getattr(config, "max_position_embeddings", 0) or getattr(config, "max_seq_len", 0)
    return int(limit) - first_position(config) if limit > 0 else _ANY_LENGTH


def blocks_of(model: Any) -> list[nn.Module]:
    """The largest stack of layers. With an encoder or an image tower too, the decoder's."""
    config = model.config
    has_several = config.is_encoder_decoder or config.get_text_config() is not config
    part = model.get_decoder() if has_several else model
    stacks = [module for module in part.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda s: sum(p.numel() for p in s.parameters()), default=[]))


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    """A classifier's layer that gives the logits, with its path."""
    return [(path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear)][-1]


def stages_of(model: nn.Module) -> dict[nn.Module, int]:
    """When each module runs: its block's number, 0 below the blocks, their count above them."""
    blocks = blocks_of(model)
    stages = {
        module: 0
        if isinstance(module, nn.Embedding) or name.endswith(("project_in", "embeddings.LayerNorm"))
        else len(blocks)
        for name, module in model.named_modules()
    }
    return stages | {module: n for n, block in enumerate(blocks) for module in block.modules()}
