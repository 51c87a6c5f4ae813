"""Predictions for new rows, from the command line and from a notebook."""

import csv
import json
import math
from pathlib import Path

import datasets
import openpyxl
import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import zo_fed
from tests.commands import call, losses
from tests.samples import write_hub
from tests.specs import stored_spec
from zo_fed.tasks.sources import Hub

ROWS = [
    {"text": f"A {('dull', 'warm')[n % 2]} film {'so ' * (n % 7)}", "label": n % 2}
    for n in range(30)
]
ANSWERS = {0: "bad", 1: "good"}
SHORT = {"iterations": 2, "lr": 1e-3, "train_batch_size": 4, "num_pert": 2, "quiet": True}


@pytest.fixture(scope="module")
def trained(reader, tmp_path_factory):
    options = {"answers": ANSWERS, "prompt": "{text} It was", "large_model": reader} | SHORT
    return zo_fed.simulate(data=ROWS, output_dir=tmp_path_factory.mktemp("run"), **options)


def test_a_run_and_its_export_predict_what_stock_transformers_does(trained):
    assert call("export", trained.folder, "out") == 0
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("out"),
        AutoTokenizer.from_pretrained("out"),
    )
    answers = [tokenizer.encode(f" {word}")[-1] for word in ANSWERS.values()]
    texts = ["A warm old town.", "Two", "A warm old town, and so slow"]
    for source in (trained, "out"):
        for text, row in zip(texts, zo_fed.predict(source, texts), strict=True):
            logits = model(**tokenizer(f"{text} It was", return_tensors="pt")).logits[
                0, -1, answers
            ]
            assert row["probability_1"] == pytest.approx(logits.softmax(0)[1].item(), abs=1e-5)
            assert (row["text"], row["prediction"]) == (text, str(logits.argmax().item()))


@pytest.mark.parametrize(
    "options",
    [{"answer_scoring": "likelihood"}, {"engine": "general"}, {"model_kind": "classifier"}],
)
def test_probabilities_give_the_runs_own_loss(reader, options):
    answers = {0: "very dull", 1: "a warm one"}
    run = zo_fed.simulate(
        data=ROWS, validation=ROWS, answers=answers, large_model=reader, **SHORT | options
    )
    rows = zo_fed.predict(run, ROWS)
    loss = -sum(math.log(row[f"probability_{row['label']}"]) for row in rows) / len(rows)
    assert loss == pytest.approx(run.summary["final_eval"]["loss"], abs=1e-4)


def test_generated_answers_stay_with_their_rows(reader):
    pairs = [{"prompt": f"Say {n}", "completion": "a" * n} for n in range(1, 9)]
    run = zo_fed.simulate(data=pairs, large_model=reader, max_new_tokens=4, **SHORT)
    model, tokenizer = zo_fed.load_model(run), AutoTokenizer.from_pretrained(reader)
    chat = [{"role": "user", "content": "Two friends"}]
    rows = [
        {"prompt": "A long, slow story"},
        {"prompt": None},
        {"prompt": "Hi"},
        {"messages": chat},
    ]
    inputs = [tokenizer.encode("A long, slow story"), None, tokenizer.encode("Hi")]
    inputs.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    for row, tokens in zip(zo_fed.predict(run, rows), inputs, strict=True):
        new = tokens and model.generate(torch.tensor([tokens]), max_new_tokens=4)[0, len(tokens) :]
        assert row["prediction"] == (
            tokens and tokenizer.decode(new, skip_special_tokens=True).strip()
        )


def test_no_row_or_cell_is_lost_and_formulas_stay_text(trained, capsys):
    cells = [["=id", "Text", "n", "n"], ["007", "=1+1", "-5", "@a"], ["8", "", "", "é;=b"]]
    with Path("new.csv").open("w", newline="") as file:
        csv.writer(file).writerows(cells)
    for suffix in ("csv", "xlsx", "jsonl", "json", "parquet"):
        assert call("predict", trained.folder, "new.csv", f"--out=out.{suffix}") == 0
    assert "1 of them had no text" in capsys.readouterr().out
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        head, first, second = csv.reader(file)
    assert head == ["'=id", "Text", "n", "n.3", "prediction", "probability_0", "probability_1"]
    assert (first[:4], second) == (["007", "'=1+1", "-5", "'@a"], [*cells[2], "", "", ""])
    cell = openpyxl.load_workbook("out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    listed = json.loads(Path("out.json").read_text())
    assert listed == list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert listed[0] == pandas.read_parquet("out.parquet").iloc[0].to_dict()

    for arguments, message in [
        ("new.csv --out=new.csv", "already exists"),
        ("out.csv --out=again.csv", 'already has a column "prediction"'),
        ("new.csv --out=out.doc", "should end in"),
    ]:
        assert call("predict", trained.folder, *arguments.split()) == 2
        assert message in capsys.readouterr().err
    assert not [*Path().glob("again*"), *Path().glob(".partial*")]


def test_every_form_of_rows_trains_alike_and_comes_back_in_its_form(trained, reader, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    frame, rows = pandas.DataFrame(ROWS, index=range(60, 0, -2)), datasets.Dataset.from_list(ROWS)
    reordered = datasets.Dataset.from_list(ROWS[::-1]).select(range(29, -1, -1))
    write_hub(Hub("local/reviews", "one", validation=None), ROWS)
    options = {"answers": ANSWERS, "prompt": "{text} It was", "large_model": reader} | SHORT
    for source in (frame, reordered, datasets.DatasetDict(train=rows), "local/reviews:one"):
        assert losses(zo_fed.simulate(dataset=source, **options).folder) == losses(trained.folder)
    expected = [row["prediction"] for row in zo_fed.predict(trained, ROWS)]
    assert zo_fed.predict(trained, frame).equals(frame.assign(**zo_fed.predict(trained, frame)))
    assert list(zo_fed.predict(trained, frame)["prediction"]) == expected
    assert list(zo_fed.predict(trained, reordered)["prediction"]) == expected
    assert not any(b"warm film" in f.read_bytes() for f in trained.folder.rglob("*") if f.is_file())


def test_a_loaded_model_each_clients_rows_and_a_callback(reader):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(reader),
        AutoTokenizer.from_pretrained(reader),
    )
    named = datasets.Dataset.from_list(ROWS).cast_column(
        "label", datasets.ClassLabel(names=["no", "yes"])
    )
    seen, before = [], model.lm_head.weight.clone()

    def callback(line):
        seen.append(line)
        return line["round"] == 3

    options = SHORT | {"iterations": 9, "output_dir": "run", "answers": "auto", "model": model}
    options |= {"data": [named, named.select(range(10))], "tokenizer": tokenizer}
    run = zo_fed.simulate(callback=callback, **options)
    assert seen == [run.evaluations[0], *run.rounds, run.evaluations[1]]
    assert [site["examples"] for site in run.evaluations[1]["sites"]] == [3, 1]
    assert (len(run.rounds), stored_spec("run").labels) == (3, "no,yes")
    assert model.lm_head.weight.equal(before)
    assert len(zo_fed.simulate(**options | {"iterations": 4}).rounds) == 4
    Path("run").rename("moved")
    assert not zo_fed.load_model("moved").lm_head.weight.equal(before)
    model.lm_head.weight.data += 1
    with pytest.raises(zo_fed.InputError, match="a run of another model"):
        zo_fed.simulate(**options | {"output_dir": "moved"})


def test_a_classifiers_output_needs_no_wrapper(reader):
    pairs = [({"input_ids": torch.tensor([5 + n % 2, 9])}, n % 2) for n in range(8)]
    found = []
    for loss in (
        torch.nn.CrossEntropyLoss(),
        lambda output, y: torch.nn.functional.cross_entropy(output.logits, y, reduction="none"),
    ):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(reader)
        found.append(zo_fed.train(model, loss, pairs, pairs, **SHORT).summary["final_eval"])
    assert found[0] == pytest.approx(found[1], abs=1e-4)
    hits = [model(x["input_ids"][None]).logits.argmax() == y for x, y in pairs]
    assert found[1]["accuracy"] == sum(hits) / len(hits)


def test_dir_lists_the_interface():
    assert {"simulate", "predict", "train", "register_method"} <= {*dir(zo_fed)}
    assert all(hasattr(zo_fed, name) for name in dir(zo_fed))
