import csv
import json
import random
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest.mock import Mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset
from transformers import AutoTokenizer

from tests import stock
from tests.commands import call
from tests.models import sentences, tiny_tokenizer
from tests.samples import write_hub, write_official
from tests.specs import spec_of
from zo_fed.errors import InputError, RunError
from zo_fed.tasks.catalog import SST2, TASKS
from zo_fed.tasks.data import Data
from zo_fed.tasks.digests import digest_of_pairs
from zo_fed.tasks.images import Images
from zo_fed.tasks.rows import Rows
from zo_fed.tasks.sources import Hub
from zo_fed.tasks.splits import validation_batches

ROWS = [('"odd" , {but} fine; é', 1), ("NA", 0), ("null", 1)]
TSV = 'sentence\tlabel\n"odd" , {but} fine; é \t1\nNA\t0\nnull\t1\n'
CSV = 'sentence,label\n"""odd"" , {but} fine; é",1\nNA,0\nnull,1\n'
RECORDS = [{"idx": n, "sentence": f"{s} ", "label": label} for n, (s, label) in enumerate(ROWS)]
TOKENIZER = tiny_tokenizer()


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
        ("train.tsv", TSV + "\t1\n"),
        *(("train.tsv", TSV.encode(name)) for name in ("cp1252", "utf-16")),
        ("train.tsv", f"\ufeff{TSV}".encode("utf-16-be")),
        ("train.tsv", CSV),
        ("train.csv", CSV),
        ("train.csv", CSV.replace(",1\n", ",1.00E+00\n")),
        ("train.csv", CSV.replace(",1\n", ",1e+00\n")),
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
        ("train.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: the sentence is not text"),
        ("train.json", '[{"text": "a", "label": 1},\n{"text"]', "line 2 is not valid JSON"),
        ("train.tsv", TSV + "b\n", "line 5 has 1 cells"),
        ("train.csv", "label,sentence\n1,good, very\n", "line 2 has 3 cells"),
        ("train.csv", 'label,sentence\n1,"good\n0,bad\n', "line 2: unexpected end of data"),
        ("train.jsonl", '{"text": "a", "label": 1}\n{"text"\n', "line 2 is not valid JSON"),
        ("train.jsonl", '{"text": "a"}\n', "line 1: expected the columns"),
        pytest.param("train.json", "[" * 100_000, "not valid JSON", id="deep"),
        ("train.json", '[{"text": NaN, "label": 1}]', "item 1: the sentence is empty"),
        ("train.tsv", 'text\tlabel\n"a\t1\nb"\t0\n', "lines 2 to 3 may be one row"),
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
        batch = Data(spec_of(), tmp_path, tokenizer).training.batch([0, 1])
        tokenizer.truncation_side = "left"
        expected = tokenizer([f"{s} It was" for s in texts], truncation=True, max_length=31)
        assert [list(example.tokens) for example in batch.examples] == expected["input_ids"]
        assert batch.answers == (tokenizer.encode(" bad")[-1], tokenizer.encode(" good")[-1])


def test_a_sentence_that_spells_a_special_token_stays_text(pretrained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    load(tmp_path, "train.tsv", f"sentence\tlabel\nthe {tokenizer.eos_token} end\t1\n")
    [example] = Data(spec_of(), tmp_path, tokenizer).training.batch([0]).examples
    assert tokenizer.eos_token_id not in example.tokens[1:]


def sample(folder=None, tokenizer=TOKENIZER, **options):
    spec = spec_of(**{"dataset": "demo"} | options)
    split = Data(spec, folder, tokenizer).validation
    return list(validation_batches(spec, split))


def test_eval_examples_is_a_sample_that_only_its_own_seed_changes():
    first = sample(eval_examples=70)
    assert [len(batch.examples) for batch in first] == [64, 6]
    assert sample(eval_examples=70, seed=1) == first != sample(eval_examples=70, eval_seed=1)


def test_multirc_is_sampled_by_whole_questions(reader, tmp_path):
    cases = stock.read_cases("multirc", write_official("multirc", tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(reader)
    [batch] = sample(tmp_path, tokenizer, dataset="multirc", eval_examples=5)
    prompts = [tokenizer.decode(e.prompt, skip_special_tokens=True) for e in batch.examples]
    questions = {case.question for case in cases if case.prompt in prompts}
    assert len(questions) == len({question.group for question in batch.questions}) == 5
    assert prompts == [case.prompt for case in cases if case.question in questions]


def test_a_limit_that_leaves_the_sentence_no_room_is_refused(tiny, capsys):
    prompt = "--prompt=" + "A warm film . It was good . " * 4 + "{sentence} It was"
    options = ["--dataset=demo", "--large-model", tiny, prompt, "--iterations=1", "--lr=0"]
    assert call("simulate", *options) == 2
    assert "--max-length=31 leaves no room" in capsys.readouterr().err
    assert call("simulate", *options, "--max-length=60") == 0


@pytest.mark.parametrize("texts", [["a\tb", "c"], ["if x:\n\ty\tz", 'a "b"'], ["\t", "a\t\tb"]])
def test_a_quoted_tab_is_text(tmp_path, texts):
    with (tmp_path / "train.tsv").open("w", newline="") as file:
        rows = [["label", "text"], *([1, f"<{text}>"] for text in texts)]
        csv.writer(file, dialect="excel-tab").writerows(rows)
    assert sentences(SST2, "train", tmp_path) == [(f"<{text}>", 1) for text in texts]


def test_a_quotation_that_would_swallow_a_column_is_text(tmp_path):
    (tmp_path / "train.tsv").write_text('question1\tquestion2\tlabel\n"Why so\tIs it 6"\t1\n')
    [row] = Rows(TASKS["qqp"], "train", tmp_path, None)
    assert row.texts == {"question1": '"Why so', "question2": 'Is it 6"'}


def test_an_unreadable_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.iterdir", Mock(side_effect=PermissionError(13, "Denied")))
    for task in ("sst2", "mnist"):
        with pytest.raises(InputError, match=f"--data-dir: cannot read {tmp_path}: Denied"):
            len(Data(spec_of(dataset=task), tmp_path, TOKENIZER).training)


@pytest.mark.parametrize(("status", "exit_status"), [(404, 2), (401, 2), (503, 1), (429, 1)])
def test_a_hub_outage_may_be_retried_and_a_wrong_name_may_not(
    status, exit_status, tmp_path, monkeypatch
):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            if status in (401, 404):
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever).start()
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path / "hub")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's own attempts
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            with pytest.raises(RunError, match="cannot load stanfordnlp/sst2") as failure:
                sentences(SST2, "train", None)
        finally:
            server.shutdown()
    assert failure.value.exit_status == exit_status


def test_offline_only_a_wrong_name_is_the_users_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def exit_status(hub):
        with pytest.raises(RunError) as failure:
            sentences(replace(SST2, source=hub), "validation", None)
        return failure.value.exit_status

    write_hub(Hub("local/reviews", "one"), RECORDS)
    assert exit_status(Hub("absent/reviews")) == 1
    for wrong in (Hub("a/b/c"), Hub("local/reviews", "two"), Hub("local/reviews", "one", "dev")):
        assert exit_status(wrong) == 2
    # The cache now holds another subset of a data set that cannot be reached.
    (tmp_path / "cache/reviews").rename(tmp_path / "cache/absent___reviews")
    assert exit_status(Hub("absent/reviews", "two")) == 1


def test_a_hub_sets_empty_rows_are_skipped_and_counted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    pairs = [("", "a"), ("b", "c"), ("d", " "), (None, "e"), ("f", "g")]
    write_hub(TASKS["xsum"].source, [{"document": d, "summary": s} for d, s in pairs])
    assert [row.target for row in Rows(TASKS["xsum"], "train", None, None)] == [("c",), ("g",)]
    assert "Skipped empty rows: 3" in caplog.text


def test_the_digest_is_of_the_rows_and_not_of_their_file(tmp_path):
    def digest(name, content, **options):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        if name.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), folder / name)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return Data(spec_of(**options), folder, TOKENIZER).training.digest

    forms = {"tsv": TSV, "csv": CSV, "json": RECORDS, "parquet": RECORDS}
    [same] = {digest(f"train.{suffix}", content) for suffix, content in forms.items()}
    assert same == "89914b1d6792cf6c36c0ed2e31262cfa"  # which stored runs hold
    first, *rest = RECORDS
    changes = [
        rest,
        [*rest, first],
        [first | {"label": 0}, *rest],
        [first | {"sentence": "a"}, *rest],
    ]
    others = [digest("train.json", records) for records in changes]
    for records in (RECORDS, [first | {"idx": 1}, *rest]):
        others.append(digest("train.json", records, split_column="idx"))
    assert len({same, *others}) == 7


@pytest.mark.parametrize(
    "form",
    [
        TensorDataset,
        lambda x, y: Subset(TensorDataset(x, y), range(99)),
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: [({"x": a.numpy()}, b.item()) for a, b in zip(x, y, strict=True)],
        lambda x, y: torch.stack([x[:, 0].bfloat16(), y.bfloat16()], 1),
        lambda x, y: Images(x.numpy(), y.numpy(), 0.0, 1.0),
    ],
)
def test_the_digest_of_pairs_in_memory_covers_every_value(form):
    x, y = torch.rand(100, 3), torch.arange(100)
    one = (y == 41).long()
    versions = [(x, y), (x.clone(), y.clone()), (x + one[:, None], y), (x, y + one), (x.flip(0), y)]
    first, again, *others = (digest_of_pairs(form(*version)) for version in versions)
    assert (first, len(first), len({first, *others})) == (again, 32, 4)


def test_the_digest_of_a_lazy_augmenting_dataset_is_quick_and_repeatable():
    reads = []

    class Lazy(Dataset):
        def __init__(self, label):
            self.label = label

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            reads.append(index)
            noise = random.random() + np.random.rand() + torch.rand(1)
            return np.random.default_rng().random(3), self.label + noise

    state = torch.get_rng_state()
    assert digest_of_pairs(Lazy(0)) == digest_of_pairs(Lazy(0)) != digest_of_pairs(Lazy(1))
    assert len(reads) < 100
    assert torch.equal(torch.get_rng_state(), state)


def test_the_demos_validation_sentences_are_held_out():
    train, validation = (
        dict(sentences(TASKS["demo"], split, None)) for split in ("train", "validation")
    )
    assert (len(train), len(validation), len(train | validation)) == (400, 200, 600)
