"""The options that choose the model, and what of it is trained."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from zo_fed.config.section import Clash, Values, option
from zo_fed.engine.options import Dtype
from zo_fed.tasks.options import DEFAULT_MODEL, TaskOptions, pretrained_for_images
from zo_fed.zo.options import RunOptions

FINGERPRINT = "^[0-9a-f]{32}$"
OPT = {
    f"opt-{size}": f"facebook/opt-{size}"
    for size in ("125m", "350m", "1.3b", "2.7b", "6.7b", "13b", "30b")
}
MODELS = {
    **OPT,
    **{f"qwen3-{size}b": f"Qwen/Qwen3-{size}B" for size in (0.6, 1.7, 4, 8, 14, 32)},
    **{f"llama-3.2-{size}b": f"meta-llama/Llama-3.2-{size}B" for size in (1, 3)},
    "gemma-3-270m": "google/gemma-3-270m",
    "gemma-3-1b": "google/gemma-3-1b-pt",
    **{
        f"{family}-{size}".lower(): f"HuggingFaceTB/{family}-{size}"
        for family in ("SmolLM", "SmolLM2")
        for size in ("135M", "360M", "1.7B")
    },
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
}
_LORA = ["--lora"]


def _locate(name: str) -> str:
    """A folder becomes absolute, so that it means the same to a later command elsewhere."""
    path = os.path.expanduser(name)  # unlike pathlib's, these never raise
    return os.path.realpath(path) if os.path.isdir(path) else MODELS.get(name.lower(), name)


class ModelOptions(TaskOptions, RunOptions):
    """The model"""

    large_model: Annotated[str, AfterValidator(_locate)] = option(
        DEFAULT_MODEL,
        "The model to fine-tune: a short name such as opt-125m, a Hub id, or the folder of a "
        "model, an adapter or a finished run. Each participant may name its own copy of the same "
        "weights.",
        min_length=1,
        max_length=2000,
    )
    fingerprint: str | None = option(
        None,
        "Accept only participants whose base model has this fingerprint. By default the first "
        "participant to join sets it.",
        pattern=FINGERPRINT,
    )
    model_dtype: Dtype = option(
        "float32", "The precision of the frozen weights and of the matrix products."
    )
    trainable: str | None = option(
        None,
        "Train only the tensors whose names match these patterns, such as 'layers.1[01],!bias'. "
        "By default all are trained, unless the method makes its own choice.",
        max_length=2000,
    )
    lora: bool = option(False, "Train LoRA adapters, and leave the base weights as they are.")
    lora_r: int = option(8, "The rank of the LoRA adapters.", needs=_LORA, ge=1, le=256)
    lora_alpha: int = option(
        16,
        "An adapter's output is multiplied by this number divided by its rank.",
        needs=_LORA,
        ge=1,
    )
    lora_targets: str | None = option(
        None,
        "The layers that get adapters, such as q_proj,fc1 or all-linear. By default they are the "
        "query and value projections.",
        needs=_LORA,
    )
    prefix_tokens: int | None = option(
        None,
        "Train a prefix of this many tokens, and leave the base weights as they are.",
        ge=1,
        le=256,
    )

    clashes: ClassVar[Sequence[Clash]] = (("--lora", "--prefix-tokens", "a run has one adapter"),)

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        defaults: dict[str, Any] = {"lora": any(name.startswith("lora_") for name in given)}
        if not pretrained_for_images(given):
            return defaults
        return defaults | {"model_kind": "image"}
