"""Files as Excel, pandas, the Hub and chat tools save them give the clean file's examples."""

import gzip
import json
from pathlib import Path

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.specs import spec_of
from zo_fed.errors import InputError
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.rows import Rows

PAIRS = [("Café “odd” €5", "yes"), ("two\nlines, 007", "no"), ("2024-01-31", "yes")]
FRAME = pandas.DataFrame(PAIRS, columns=["Ticket text", "label"], index=[7, 3, 5])
TASK = {"prompt": "{ticket text}", "labels": "no,yes"}


def read(source=".", **options):
    task = task_of(spec_of(dataset="custom", **options))
    return [(row.texts, row.target) for row in Rows(task, "train", Path(source), None)]


def workbook(name):
    sheet = (book := openpyxl.Workbook()).active
    for row in [
        ["Tickets, 2024"],
        [],
        [None, "Ticket\ntext", "LABEL"],
        *([None, *p] for p in PAIRS),
    ]:
        sheet.append(row)
    book.save(name)


def shards():
    for number in range(3):
        FRAME[number : number + 1].to_parquet(f"train-0000{number}-of-00003.parquet")


SAVERS = {
    "cp1252": lambda: FRAME.to_csv("train.csv", sep=";", encoding="cp1252"),
    "utf-16": lambda: FRAME.to_csv("train.txt", sep="\t", encoding="utf-16"),
    "xlsx": lambda: workbook("Train.XLSX"),
    "broken header": lambda: FRAME.to_csv("train.csv", header=["Ticket\r\ntext", "label"]),
    "csv.gz": lambda: FRAME.to_csv("train.csv.gz"),
    "jsonl.gz": lambda: FRAME.to_json("train.jsonl.gz", orient="records", lines=True),
    "to_json": lambda: FRAME.to_json("train.json"),
    "indented": lambda: FRAME.to_json("train.json", indent=2),
    "shards": shards,
    "no header": lambda: FRAME.to_csv("train.csv", header=False, index=False),
    "no header in xlsx": lambda: FRAME.to_excel("train.xlsx", header=False, index=False),
    "one file": lambda: FRAME.to_csv("tickets.csv"),
    "empty texts": lambda: pandas.concat([FRAME, FRAME.assign(**{"Ticket text": None})]).to_csv(
        "train.csv"
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_each_way_to_save_a_table_gives_the_same_examples(saver):
    SAVERS[saver]()
    names = {"column_names": "ticket text,label"} if "no header" in saver else {}
    expected = [({"ticket text": text}, int(label == "yes")) for text, label in PAIRS]
    assert read(**TASK, **names) == expected


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=4))
def test_utf_8_is_never_taken_for_another_encoding(texts):
    records = [{"prompt": f"<{text}>".replace("\r", ""), "completion": "a"} for text in texts]
    Path("train.json").write_bytes(json.dumps(records, ensure_ascii=False).encode())
    assert [own["prompt"] for own, _ in read()] == [record["prompt"] for record in records]


def test_the_encoding_shows_however_late_its_first_letter_stands():
    Path("train.csv").write_bytes(f"ticket text,label\n{'a' * 300_000}é,no\n".encode())
    assert read(**TASK) == [({"ticket text": "a" * 300_000 + "é"}, 0)]


def test_faults_are_named():
    def refusal(name, content, **options):
        (folder := Path(str(len([*Path().iterdir()])))).mkdir()
        (folder / name).write_bytes(content)
        with pytest.raises(InputError) as caught:
            read(folder, **TASK, **options)
        return str(caught.value)

    assert "only 1 of the 2 files" in refusal("train-00000-of-00002.parquet", b"")
    for text, encoding in (("Где моя новая карта", "cp1251"), ("我的新卡在哪里呢", "gbk")):
        content = f"ticket text,label\n{text},no".encode(encoding)
        assert "save it as UTF-8" in refusal("train.csv", content)
    assert "cannot read" in refusal("train.csv.gz", gzip.compress(FRAME.to_csv().encode())[:-9])
    assert "not an Excel workbook" in refusal("train.xlsx", b"label")
    assert "--column-names" in refusal("train.csv", b"a,yes\n")
    assert "as are 10 more rows" in refusal(
        "train.csv", b"ticket text,label\na,no\n" + b",no\n" * 11
    )
    assert "save it as UTF-8" in refusal(
        "train.csv", b"ticket text,label\n" + "é,no\n".encode() * 100 + b"\xe9,no"
    )


def test_a_null_in_one_column_of_a_prompt_is_empty_text():
    records = [{"instruction": "Greet", "input": empty, "output": "Hi"} for empty in (None, "")]
    Path("alpaca.json").write_text(json.dumps(records))
    found = read("alpaca.json", prompt="{instruction}{input}", label_column="output")
    assert found == [({"instruction": "Greet", "input": ""}, ("Hi",))] * 2


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def test_each_layout_of_a_chat_gives_the_same_turns():
    def turns(record):
        Path("train.jsonl").write_text(json.dumps(record))
        return read()

    said = [
        ("system", "Be brief"),
        ("user", "Hi there"),
        ("assistant", "Yes"),
        ("user", "So?"),
        ("assistant", "No"),
    ]
    chat, roles = [message(*turn) for turn in said], {"user": "human", "assistant": "gpt"}
    clean = turns({"messages": chat})
    assert clean == [(chat[:3], ("Yes",)), (chat, ("No",))]
    parts = [message(r, [{"type": "text", "text": t} for t in (c[:2], c[2:])]) for r, c in said]
    assert turns({"messages": parts}) == clean
    assert (
        turns({"conversations": [{"from": roles.get(r, r), "value": c} for r, c in said]}) == clean
    )
    assert turns({"prompt": chat[:4], "completion": chat[4:]}) == clean[1:]
    calls = [{"function": {"name": "f"}}]
    null, empty = ([*chat[:2], message("assistant", c, tool_calls=calls)] for c in (None, ""))
    assert turns({"messages": null}) == turns({"messages": empty}) == [(empty, ("",))]
    with pytest.raises(InputError, match="not text, such as an image"):
        turns({"messages": [message("user", [{"type": "image_url"}]), chat[2]]})
