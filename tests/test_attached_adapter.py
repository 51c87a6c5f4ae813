"""A model folder that holds whole weights and an adapter."""

from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import stock
from tests.commands import call, lines
from tests.models import save_tiny, tiny_model
from zo_fed.models.loading import load_model, load_tokenizer
from zo_fed.models.pins import fingerprint
from zo_fed.tasks.catalog import TASKS


def save_with_adapter(targets, **settings):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)
    folder = save_tiny("model")
    peft.get_peft_model(tiny_model(), config).save_pretrained(folder, save_embedding_layers=False)


def stock_loss(folder):
    cases = stock.read_cases("sst2", TASKS["demo"].source / "validation.tsv")
    loaded = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    with torch.no_grad():
        return pytest.approx(stock.scores("sst2", cases, *loaded)["loss"], abs=2e-5)


def train_and_export(flags, *options, export=()):
    run = "--large-model=model", "--iterations=2", "--lr=0.01", "--output-dir=run"
    assert call("simulate", *flags, *run, *options) == 0
    assert call("export", "run", "out", *export) == 0
    first, *_, last = (line["loss"] for line in lines("run", "eval"))
    assert abs(first - last) > 1e-4
    assert not Path("out/adapter_config.json").exists()
    assert last == stock_loss("out")
    return first


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("targets", "whole", "options", "export"),
    [
        (["q_proj", "v_proj"], None, [], []),
        (["q_proj", "v_proj"], None, ["--lora"], []),
        (["q_proj", "fc1"], None, ["--lora"], ["--merge"]),
        (["lm_head"], None, [], []),
        (["embed_tokens"], None, [], []),
        (["fc1"], ["lm_head"], [], []),
    ],
)
def test_a_run_starts_from_the_stock_model_and_exports_what_it_scored(
    flags, targets, whole, options, export
):
    save_with_adapter(targets, modules_to_save=whole)
    assert train_and_export(flags, *options, export=export) == stock_loss("model")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [[], ["--lora"]])
def test_a_run_with_the_unmerged_fingerprint_of_release_0_1_exports_too(flags, options):
    save_with_adapter(["q_proj", "fc1"])
    unmerged = fingerprint(load_model("model"), load_tokenizer("model"))
    train_and_export(flags, f"--fingerprint={unmerged}", "--trainable=lora_B", *options)
