"""Pins change with a model's function, and with nothing else."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import call
from tests.models import CASES, save_reader, save_tiny
from zo_fed.models.loading import load_model, load_tokenizer
from zo_fed.models.pins import pins


def pins_of(name):
    return pins(load_model(name), load_tokenizer(name))


@pytest.mark.parametrize("case", [*CASES, "distilbert/distilgpt2"])
def test_saving_or_exporting_a_model_again_keeps_its_pins(case):
    name = save_reader("model", case) if case in CASES else case
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(name).save_pretrained("again")
    run = "--dataset=demo", "--iterations=1", "--lr=1e-5", "--num-pert=1", "--train-batch-size=1"
    assert (
        call("simulate", *run, "--eval-iterations=0", "--large-model", name, "--output-dir=r") == 0
    )
    assert call("export", "r", "exported", "--round=0") == 0
    assert pins_of(name) == pins_of("again") == pins_of("exported")


def changed_by(file, change, case="llama"):
    folder = save_reader("model", case)
    before, content = pins_of(folder), json.loads(Path(folder, file).read_text())
    change(content)
    Path(folder, file).write_text(json.dumps(content))
    return {name: value for name, value in pins_of(folder).items() if before.get(name) != value}


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("opt", "activation_function", "gelu"),
        ("llama", "rms_norm_eps", 0.001),
        ("llama", "rope_parameters", {"rope_theta": 5.0, "rope_type": "default"}),
        ("gpt2", "n_head", 2),
        ("mistral", "sliding_window", 9),
        ("granite", "logits_scaling", 3.0),
    ],
)
def test_a_setting_that_changes_the_function_is_named(case, name, value):
    changed = changed_by("config.json", lambda config: config.update({name: value}), case)
    assert changed == {f"config.{name}": json.dumps(value)}


def test_other_settings_change_nothing():
    settings = {"attention_dropout": 0.5, "initializer_range": 1.0, "use_cache": False}
    settings |= {"dtype": "float16", "transformers_version": "5.0", "eos_token_id": 3, "note": 1}
    assert not changed_by("config.json", lambda config: config.update(settings))


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("tokenizer.json", lambda rules: rules["model"]["merges"].pop(), "tokenizer"),
        ("tokenizer.json", lambda rules: rules.update(normalizer={"type": "NFKC"}), "tokenizer"),
        ("tokenizer_config.json", lambda rules: rules.update(eos_token="<|close|>"), "tokenizer"),
    ],
)
def test_a_tokenizers_rules_are_pinned(file, change, name):
    assert name in changed_by(file, change)


def test_the_chat_template_is_pinned_and_using_a_tokenizer_changes_nothing():
    model, tokenizer = load_model(save_tiny("model")), load_tokenizer("model")
    before = pins(model, tokenizer)
    tokenizer(["a good film", "bad"], padding=True, truncation=True, max_length=3)
    tokenizer.chat_template = "{{ messages }}"
    assert [n for n, pin in pins(model, tokenizer).items() if pin != before[n]] == ["chat_template"]


def test_a_modules_architecture_is_pinned_alike_in_every_process():
    layers = nn.Tanh(), nn.ReLU(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)
    assert len({pins(nn.Sequential(layer), None)["architecture"] for layer in layers}) == 4
    code = """
from torch import nn
from zo_fed.models.pins import pins
class Own(nn.Module):
    def extra_repr(self):
        return repr(lambda: 0)
print(pins(nn.Sequential(nn.Linear(2, 2), Own()), None)["architecture"])
"""
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)}) == 1
