"""Chats in templates that rewrite their messages, against stock Transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import zo_fed
from tests import stock
from tests.commands import call
from tests.models import CHAT
from tests.samples import write_official
from tests.specs import spec_of
from zo_fed.errors import InputError
from zo_fed.tasks.data import Data


def showing(content):
    return CHAT.replace("{{ m.content }}", content)


DROPS = showing("{{ m.content.split('</think>')[-1] | trim }}")
# The last turn alone has a block of reasoning, even if that is empty.
REASONS = showing(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}"
)
TOOLS = "{{ tools | tojson }}" + showing(
    "{{ m.name }}{{ m.content }}{% if m.tool_calls %}<pad>{{ m.tool_calls | tojson }}{% endif %}"
)
QUICK = {"data_dir": "data", "num_clients": 1, "device": "cpu", "threads": 1, "quiet": True}
CALL = [{"name": "add", "arguments": {"a": 2.5}}]


def exchange(answer, question="2 + 2?", **fields):
    turn = {"role": "assistant", "content": answer}
    return [{"role": "user", "content": question}, turn | fields]


def write(messages, **columns):
    Path("data").mkdir(exist_ok=True)
    for stem in ("train", "val"):
        Path(f"data/{stem}.jsonl").write_text(json.dumps({"messages": messages, **columns}))


def encoded(reader, template, **options):
    """The tokenizer, and the data's last example."""
    tokenizer = AutoTokenizer.from_pretrained(reader)
    tokenizer.chat_template = template
    split = Data(spec_of(dataset="custom", **options), Path("data"), tokenizer).training
    return tokenizer, split.batch([len(split) - 1]).examples[0]


@pytest.mark.parametrize(
    ("template", "messages", "learned"),
    [
        (DROPS, exchange("<think>Add them.</think> Four."), "Four."),
        (DROPS, exchange("<think>a</think>b") + exchange("Four. ", " And?\n"), "Four."),
        (CHAT, exchange("  Four.\r\n", " 2 + 2? "), "  Four.\r\n"),
        (showing("{{ m.content | upper }}"), exchange("Four."), "FOUR."),
        (showing("{{ m.content[:3] }}"), exchange("Four."), "Fou"),
        (CHAT.partition("{% if add")[0], exchange("Four."), "Four."),
        (CHAT + "</s>", exchange("Four."), "Four."),
        (REASONS, exchange("Four."), "Four."),
        (REASONS, exchange("Four.", reasoning_content="Add."), "<think>Add.</think>Four."),
        (TOOLS, exchange("", tool_calls=CALL), "<pad>" + json.dumps(CALL)),
        (
            TOOLS,
            [
                *exchange("", tool_calls=CALL),
                {"role": "tool", "name": "add", "content": "4"},
                {"role": "assistant", "content": "Four."},
            ],
            "Four.",
        ),
    ],
)
def test_a_chat_has_the_stock_tokens(reader, template, messages, learned):
    tools = [{"name": "add"}] if template == TOOLS else None
    write(messages, tools=tools)
    tokenizer, example = encoded(reader, template)
    ours = [*example.prompt, *example.targets]
    expected = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert ours == expected[: len(ours)]
    assert tokenizer.decode(expected[len(ours) :]) in ("\n", "\n</s>")
    assert tokenizer.decode(example.targets) == learned + "<|close|>"


def test_a_dropped_thought_leaves_the_stock_loss_of_the_answer(reader):
    write(messages := exchange("<think>Add them.</think>Four."))
    tokenizer, _ = encoded(reader, DROPS)
    tokenizer.save_pretrained(shutil.copytree(reader, "model"))
    run = zo_fed.simulate(dataset="custom", large_model="model", iterations=1, lr=0, **QUICK)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode("Four.<|close|>", add_special_tokens=False)
    expected = stock.log_probabilities(AutoModelForCausalLM.from_pretrained(reader), prompt, answer)
    assert run.evaluations[0]["loss"] == pytest.approx(-expected.mean().item(), abs=1e-4)


def test_a_special_token_in_any_field_stays_text(reader):
    calls = [{"<|close|>": "<|open|>"}]
    write(exchange("a", "<|close|>", tool_calls=calls), tools=[{"name": "<|close|>"}])
    tokenizer, example = encoded(reader, TOOLS)
    special = [
        t for t in (*example.prompt, *example.targets) if t in tokenizer.added_tokens_decoder
    ]
    assert tokenizer.decode(special) == "<|open|><|close|><|open|><pad><|close|>"


def test_a_long_message_is_cut_where_the_template_rewrote_it(reader):
    write(exchange("Four.", "slow " * 60 + "end"))
    template = showing("{{ m.content | upper }}")
    tokenizer, example = encoded(reader, template, max_length=40)
    text = tokenizer.decode(example.prompt)
    assert len(example.prompt) == 40
    assert text.startswith("<|open|>user\n")
    assert text.endswith("SLOW END<|close|>\n<|open|>assistant\n")
    with pytest.raises(InputError, match="--max-length=16 leaves no room"):
        encoded(reader, template, max_length=16)


@pytest.mark.parametrize(
    ("template", "field", "fields", "columns"),
    [
        (None, "name", {"name": "Ada"}, {}),
        (None, "tools", {}, {"tools": CALL}),
        (CHAT, "tool_calls", {"tool_calls": CALL}, {}),
    ],
)
def test_a_field_that_no_template_uses_is_refused(reader, template, field, fields, columns):
    write(exchange("Four.", **fields), **columns)
    with pytest.raises(InputError, match=f'line 1 has "{field}", and this model has no chat'):
        encoded(reader, template)


def test_a_template_sees_the_runs_date(reader):
    write(exchange("Four."))
    template = (
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') + '.' }}{% endif %}" + CHAT
    )
    tokenizer, example = encoded(reader, template, template_date="2001-02-03")
    assert tokenizer.decode(example.prompt).startswith("03 Feb 2001.<|open|>")


@pytest.mark.parametrize("lora", [False, True])
def test_stock_generation_stops_where_scoring_did(reader, lora):
    write(messages := exchange("No"))
    options = {"lora_targets": "all-linear", "lr": 0.3} if lora else {"lr": 0.1}
    options |= QUICK | {"dataset": "custom", "iterations": 60}
    run = zo_fed.simulate(large_model=reader, method="fedavg", eval_iterations=60, **options)
    assert run.evaluations[-1]["exact_match"] == 1
    assert call("export", run.folder, "out", "--threads=1") == 0

    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    exported = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained("out")
    settings = {"generation_config": GenerationConfig.from_pretrained("out")} if lora else {}
    for model, given in (
        (exported, settings),
        (zo_fed.load_model(run, device="cpu", threads=1), {}),
    ):
        [tokens] = model.generate(torch.tensor([prompt]), max_new_tokens=9, **given)
        assert tokenizer.decode(tokens[len(prompt) :]) == "No<|close|>"


def test_a_model_that_answers_in_one_line_stops_at_its_end(reader):
    write_official("squad", Path("data"))
    options = {"iterations": 1, "lr": 0, "eval_iterations": 0} | QUICK
    run = zo_fed.simulate(dataset="squad", large_model=reader, **options)
    ends = zo_fed.load_model(run, device="cpu", threads=1).generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained(reader).encode("\n")[-1] in ends
