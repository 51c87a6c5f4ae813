"""Tiny models of any of Transformers' architectures, and what their stock forward gives."""

import torch
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from transformers import AutoConfig

from tests.models import VOCABULARY
from zo_fed.models.kinds import auto_class

# Each setting under the names that architectures have for it.
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size attention_hidden_size lru_width "
    "word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size d_inner "
    "shared_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "rotary_dim state_size",
    8: "head_dim d_kv d_head",
    VOCABULARY: "vocab_size",
    128: "max_position_embeddings n_positions max_seq_len context_length",
}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}


def shrunk(architecture, kind="causal", **settings):
    """Every parameter is random, so that a bias or norm that is skipped shows."""
    usual = vars(AutoConfig.for_model(architecture))
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()} | _TOKENS
    own = {name: size for name, size in sizes.items() if name in usual or name in _TOKENS}
    config = AutoConfig.for_model(architecture, **own | settings)
    torch.manual_seed(0)
    model = auto_class(kind).from_config(config, experts_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def stock_logits(model, kind, example, weights=None, decoder_start=(2,)):
    """At the example's reads, from a pass over it alone."""
    inputs = {"input_ids": torch.tensor([example.tokens])}
    if kind == "encoder-decoder":
        answer = torch.tensor([decoder_start + example.tokens[len(example.prompt) :]])
        inputs = {"input_ids": torch.tensor([example.prompt]), "decoder_input_ids": answer}
    if example.second:
        first = len(example.tokens) - example.second
        inputs["token_type_ids"] = torch.tensor([[0] * first + [1] * example.second])
    caching = {"use_cache": False} if kind == "causal" else {}
    logits = functional_call(model, weights or {}, (), inputs | caching).logits
    if kind == "classifier":
        return logits
    return logits[0, : logits.shape[1] - example.tail][-len(example.targets) :]


def stock_losses(model, kind, batch, weights=None):
    losses = []
    for example in batch.examples:
        logits = stock_logits(model, kind, example, weights)
        logits = logits[:, list(batch.answers)] if batch.answers else logits
        losses.append(cross_entropy(logits, torch.tensor(example.targets)))
    return torch.stack(losses)
