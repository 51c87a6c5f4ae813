"""The names that options take. They stand here so that checking one imports nothing heavy."""

import difflib
from collections.abc import Iterable

IMAGE_TASKS = ("mnist", "fashion", "cifar10")
FIRST_ORDER = ("fedavg", "fedadam", "fedadagrad", "fedyogi")

# By option. A plugin adds to these as it registers what they stand for.
CHOICES = {
    "dataset": [
        *("sst2", "cb", "rte", "wic", "wsc", "boolq", "multirc", "copa", "qqp"),
        *("squad", "drop", "xsum", *IMAGE_TASKS, "custom", "demo"),
    ],
    "grad_estimate_method": ["rge-forward", "rge-central"],
    "perturbation": ["gaussian", "rademacher", "lowrank"],
    "aggregation": ["mean", "median", "trim", "krum"],
}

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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
