"""Pins: short values that tell whether a base model is the one that a run was trained on."""

import hashlib
import json
import re
from dataclasses import fields
from typing import Any

from PIL import Image
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from zo_fed.engine.memory import release_pages

_LONGEST_VALUE = 60
# The settings of an architecture that cannot change what it computes in evaluation mode.
_WITHOUT_EFFECT = re.compile(
    r"""
    .*dropout | .*_pdrop | layerdrop | init_std | initializer_range  # for training from scratch
    | .*_token_id | use_cache | cache_implementation                 # for `generate`
    | summary_.*                                                     # for GPT-2's other heads
    | pretraining_tp | reorder_and_upcast_attn | is_decoder          # the same result another way
    """,
    re.VERBOSE,
)
# Attributes that an architecture reads from its config without declaring them.
_UNDECLARED = ("model_type", "head_dim", "rope_parameters", "sliding_window", "layer_types")
# Letter case, white space, digits, accents in both Unicode forms, ligatures, and other scripts.
_SAMPLE = (
    " It's  a TEST , of\t12345.6 caf\u00e9s,\r\n\n cafe\u0301s \ufb01 \u0434\u0430 \u4e2d\u6587 "
)
# The settings of an attached adapter that its weights do not show.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


def pins(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, images: Any = None
) -> dict[str, str]:
    """Saving and loading a model leaves them equal. A plain module has no tokenizer and no
    processor of `images`."""
    found = {"weights": fingerprint(model, tokenizer)}
    if tokenizer is None and images is None:
        return found | {"architecture": _digest_of(_structure(model))}
    settings = {f"config.{name}": value for name, value in _settings(model.config).items()}
    for adapter in getattr(model, "peft_config", {}).values():
        settings |= {f"adapter.{name}": getattr(adapter, name, None) for name in _ADAPTER_SETTINGS}
    for name, value in settings.items():
        text = json.dumps(value, sort_keys=True, default=_settings)
        found[name] = text if len(text) <= _LONGEST_VALUE else short_digest(text)
    if tokenizer is None:
        sample = Image.frombytes("RGB", (16, 12), bytes(range(192)) * 3)
        pixels = images(sample, return_tensors="pt")["pixel_values"]
        return found | {
            "image_processor": f"{list(pixels.shape)} {pixels.mean():.3f} {pixels.std():.3f}"
        }
    return found | {
        "tokenizer": _digest_of(_tokenizer_rules(tokenizer)),
        "chat_template": _digest_of(tokenizer.chat_template),
    }


def fingerprint(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> str:
    """The same for the same weights and vocabulary, however they are stored or later cast."""
    digest = hashlib.sha256()
    # The buffers that a language model does not store follow from its config.
    stored = model.state_dict()
    buffers = [named for named in model.named_buffers() if named[0] in stored or not tokenizer]
    for name, weight in sorted([*model.named_parameters(), *buffers]):
        digest.update(f"{name}{list(weight.shape)}".encode())
        for part in weight.detach().flatten().split(2**18):
            digest.update((part.float() if part.is_floating_point() else part).cpu().numpy().data)
        if tokenizer:  # any other model's tensors may have been written
            release_pages(weight)
    if tokenizer:
        digest.update(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
        digest.update(json.dumps(tokenizer("A test, 12 words.")["input_ids"]).encode())
    return digest.hexdigest()[:32]


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest_of(value: object) -> str:
    return short_digest(json.dumps(value, sort_keys=True))


def _settings(config: Any) -> dict[str, Any]:
    """What every architecture's config has is bookkeeping, and so is a key that none reads."""
    if not isinstance(config, PreTrainedConfig):  # a setting that JSON has no form for
        return {"value": str(sorted(config) if isinstance(config, set) else config)}
    declared = {field.name for field in fields(config)}
    declared -= {field.name for field in fields(PreTrainedConfig)}
    names = sorted(declared.union(n for n in _UNDECLARED if getattr(config, n, None) is not None))
    return {n: getattr(config, n, None) for n in names if not _WITHOUT_EFFECT.fullmatch(n)}


def _tokenizer_rules(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """What it does, and not how it is serialised, which a newer library may do in another way."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges", []) if backend else []
    special = [n for n, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special]
    tokens = tokenizer(_SAMPLE + "".join(tokenizer.convert_ids_to_tokens(special[:8])))["input_ids"]
    return [
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        [special, tokens, tokenizer.decode(tokens)],
        [tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token],
    ]


def _structure(model: nn.Module) -> list[tuple[str, str, str]]:
    """Each layer's name, class and settings as it prints them, less any address in memory."""
    return [
        (name, type(layer).__name__, re.sub(r" at 0x[0-9a-fA-F]+", "", layer.extra_repr()))
        for name, layer in model.named_modules(remove_duplicate=False)
    ]
