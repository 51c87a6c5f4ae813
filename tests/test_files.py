import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from tests.models import sentences, tiny_tokenizer
from zo_fed.config.options import Spec
from zo_fed.errors import InputError
from zo_fed.tasks.catalog import SST2, TASKS
from zo_fed.tasks.splits import open_split, validation_batches

ROWS = [('"odd" , {but} fine; é', 1), ("NA", 0), ("null", 1)]
TSV = 'sentence\tlabel\n"odd" , {but} fine; é \t1\nNA\t0\nnull\t1\n'
CSV = 'sentence,label\n"""odd"" , {but} fine; é",1\nNA,0\nnull,1\n'
RECORDS = [{"idx": n, "sentence": f"{s} ", "label": label} for n, (s, label) in enumerate(ROWS)]


def load(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sentences(SST2, "train", folder)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.tsv", TSV),
        ("Train.TSV", "\ufeff" + TSV.replace("\n", "\r\n")),
        ("train.tsv", TSV.replace("\n", "\r")),
        ("train.tsv", 'My "reviews", 2024\n\n' + TSV.replace("NA", "\t\n\nNA")),
        ("train.tsv", TSV.replace("sentence\tlabel", " Text \tLABEL")),
        ("train.tsv", TSV.replace("\t1", "\tPositive").replace("\t0", "\t0.0")),
        ("train.tsv", 'sentence\tlabel\n"""odd"" , {but} fine; é"\t1\nNA\t0\nnull\t1'),
        ("train.tsv", 'A "title"\rlabel\ttext\r1\t"""odd"" , {but} fine; é"\r0\tNA\r1\tnull'),
        ("train.tsv", CSV),
        ("train.csv", CSV),
        ("train.csv", CSV.replace(",1\n", ",1.00E+00\n")),
        ("train.csv", 'label;sentence;\n1;"""odd"" , {but} fine; é";\n0;NA;\n1;null;\n;;\n'),
        ("train.json", json.dumps(RECORDS, indent=1)),
        ("train.json", "\ufeff" + json.dumps(RECORDS)),
        ("train.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, name, text):
    assert load(tmp_path, name, text) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.tsv", "", "it is empty"),
        ("train.tsv", "sentence\tlabel\n", "has no examples"),
        (
            "train.tsv",
            "review\tlabel\na\t1\n",
            "no header with the columns sentence/text and label",
        ),
        ("train.tsv", "sentence\tlabel\tLabel\na\t1\t0\n", 'two columns are named "label"'),
        ("train.tsv", TSV + "b\t-1\n", 'line 5: label "-1" is not one of 0, 1'),
        ("train.tsv", TSV + "b\t\n", "line 5: .* an unlabelled split"),
        ("train.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: the sentence .* is not text"),
        ("train.json", '[{"text": "a", "label": 1},\n{"text"]', "line 2 is not valid JSON"),
        ("train.tsv", TSV + "\t1\n", "line 5: the sentence is empty"),
        ("train.tsv", TSV + "b\n", "line 5 has 1 cells"),
        ("train.csv", "label,sentence\n1,good, very\n", "line 2 has 3 cells"),
        ("train.csv", 'label,sentence\n1,"good\n0,bad\n', "line 2: unexpected end of data"),
        ("train.tsv", TSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("train.tsv", TSV.encode("utf-16"), "line 1 is not UTF-8"),
        ("train.jsonl", '{"text": "a", "label": 1}\n{"text"\n', "line 2 is not valid JSON"),
        ("train.jsonl", '{"text": "a"}\n', "line 1: expected the columns"),
        pytest.param("train.json", "[" * 100_000, "not valid JSON", id="deep"),
        ("train.parquet", TSV, "not a Parquet file"),
        ("test.tsv", TSV, "has no train"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, name, content)


def test_two_files_for_one_split_are_refused(tmp_path):
    load(tmp_path, "train.tsv", TSV)
    with pytest.raises(InputError, match=r"both train\.csv and train\.tsv"):
        load(tmp_path, "train.csv", CSV)


def test_the_hubs_form_loads_through_datasets_and_as_a_file(tmp_path, monkeypatch):
    # `datasets` takes a folder of the data set's name before it asks the Hub.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "stanfordnlp/sst2").mkdir(parents=True)
    for split, records in (("train", RECORDS), ("validation", RECORDS[:1])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / f"{split}.parquet")
    assert sentences(SST2, "train", None) == sentences(SST2, "train", folder) == ROWS
    assert sentences(SST2, "validation", None) == ROWS[:1]


def test_prompts_and_answers_follow_the_published_set_up(pretrained, tmp_path):
    texts = ["a quiet , moving film .", "so " * 50 + "dull"]
    load(tmp_path, "train.tsv", "sentence\tlabel\n" + "".join(f"{s} \t1\n" for s in texts))
    for tokenizer in (AutoTokenizer.from_pretrained(pretrained), tiny_tokenizer()):
        batch = open_split(Spec().resolved(), "train", tmp_path, tokenizer).batch([0, 1])
        tokenizer.truncation_side = "left"
        expected = tokenizer([f"{s} It was" for s in texts], truncation=True, max_length=31)
        assert [list(example.tokens) for example in batch.examples] == expected["input_ids"]
        assert batch.answers == (tokenizer.encode(" bad")[-1], tokenizer.encode(" good")[-1])


def test_a_sentence_that_spells_a_special_token_stays_text(pretrained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    load(tmp_path, "train.tsv", f"sentence\tlabel\nthe {tokenizer.eos_token} end\t1\n")
    [example] = open_split(Spec().resolved(), "train", tmp_path, tokenizer).batch([0]).examples
    assert tokenizer.eos_token_id not in example.tokens[1:]


def test_eval_examples_is_a_fixed_sample():
    spec, tokenizer = Spec(dataset="demo", eval_examples=70), tiny_tokenizer()
    first, second = (list(validation_batches(spec, None, tokenizer)) for _ in range(2))
    assert first == second
    assert [len(batch.examples) for batch in first] == [64, 6]


def test_the_demos_validation_sentences_are_held_out():
    train, validation = (
        dict(sentences(TASKS["demo"], split, None)) for split in ("train", "validation")
    )
    assert (len(train), len(validation), len(train | validation)) == (400, 200, 600)
