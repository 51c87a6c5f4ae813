"""Models and data that need no network. Speed depends on shapes alone, not on values."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SHAPES = {
    "opt-125m": ("opt", {}),
    "opt-350m": (
        "opt",
        {"hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        | {"word_embed_proj_dim": 512, "do_layer_norm_before": False},
    ),
    **{
        name: (
            "opt",
            {"hidden_size": width, "ffn_dim": 4 * width, "num_hidden_layers": depth}
            | {"num_attention_heads": heads},
        )
        for name, width, depth, heads in (
            ("opt-1.3b", 2048, 24, 32),
            ("opt-6.7b", 4096, 32, 32),
            ("opt-13b", 5120, 40, 40),
            ("opt-30b", 7168, 48, 56),
        )
    },
}
WORDS = [f"w{number}" for number in range(20_000)]


def random_model(
    shape: str, folder: Path, reading_as: str | None = None, dtype: str = "float16"
) -> str:
    """With that model's tokenizer, or else with one that knows only `random_data`'s words."""
    kind, settings = SHAPES[shape]
    config = AutoConfig.for_model(kind, **settings)
    tokenizer = AutoTokenizer.from_pretrained(reading_as) if reading_as else _random_tokenizer()
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    _save_random_weights(config, folder, getattr(torch, dtype))
    tokenizer.save_pretrained(folder)
    return str(folder)


def _save_random_weights(config, folder: Path, dtype: torch.dtype) -> None:
    """One file for each tensor, so that a model need not fit into memory."""
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, dtype=dtype)
    outline.config.save_pretrained(folder)
    pool = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(dtype)
    files = {}
    for number, (name, parameter) in enumerate(outline.named_parameters()):
        size = parameter.numel()
        values = pool.roll(4099 * number).repeat(-(-size // len(pool)))[:size]
        if parameter.dim() == 1 and name.endswith("weight"):  # a norm's
            values = values + 1
        files[name] = f"{number}.safetensors"
        save_file({name: values.view(parameter.shape)}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random_tokenizer() -> PreTrainedTokenizerFast:
    words = ["<unk>", "<pad>", "It", "was", "bad", "good", "a", *WORDS]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def check_readable(arguments) -> None:
    """Real sentences would be one word repeated to that tokenizer, and far too cheap."""
    if arguments.data_dir and not arguments.large_model:
        raise SystemExit("--data-dir needs --large-model, for its tokenizer")


def random_data(folder: Path) -> Path:
    """About as long as SST-2's: short phrases to train on, whole sentences to score."""
    rng = random.Random(0)
    for split, count, shape, scale in (("train", 20_000, 1.4, 8.5), ("validation", 872, 4, 5.8)):
        lengths = (1 + int(rng.gammavariate(shape, scale)) for _ in range(count))
        write_split(
            folder, split, [(" ".join(rng.choices(WORDS, k=n)), rng.randrange(2)) for n in lengths]
        )
    return folder


def write_split(folder: Path, split: str, rows: list[tuple[str, int]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = "".join(f"{sentence}\t{label}\n" for sentence, label in [("sentence", "label"), *rows])
    (folder / f"{split}.tsv").write_text(text, encoding="utf-8")
