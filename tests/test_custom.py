"""Users' own data, and how data is divided among clients."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import zo_fed
from tests import stock
from tests.commands import call, lines, losses
from tests.models import VOCABULARY, tiny_tokenizer
from tests.specs import slopes_of, spec_of, stored_entries
from zo_fed.errors import InputError
from zo_fed.tasks.catalog import SST2
from zo_fed.tasks.data import Data
from zo_fed.tasks.rows import Rows
from zo_fed.tasks.shares import Shares

REVIEWS = {"prompt": "{Review} It was", "answers": "neg=bad,pos=good", "label_column": "Mood"}
FLAGS = ["--dataset=custom", *(f"--{k.replace('_', '-')}={v}" for k, v in REVIEWS.items())]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def decoded(reader, name, content, **options):
    """Each example's prompt and answer."""
    write(f"data/{name}", content)
    tokenizer = AutoTokenizer.from_pretrained(reader)
    split = Data(spec_of(dataset="custom", **options), Path("data"), tokenizer).training
    batches = [split.batch([index]) for index in range(len(split))]
    return [
        (
            tokenizer.decode(e.prompt),
            tokenizer.decode([b.answers[t] if b.answers else t for t in e.targets]),
        )
        for b in batches
        for e in b.examples
    ]


def test_a_template_fills_columns_and_evaluates_nothing(reader):
    text = "My reviews\r\n title ;REVIEW;mood\r\n"
    text += '{0};"a {title}\r\n{{film}}";POS\r\n;;\r\nNA;null;neg\r\n'
    options = REVIEWS | {"prompt": "{{{title}}}\\n{review} It was "}
    assert decoded(reader, "train.csv", text, **options) == [
        ("</s>{{0}}\na {title}\n{{film}} It was", " good"),
        ("</s>{NA}\nnull It was", " bad"),
    ]
    with pytest.raises(InputError, match=r"no header with the columns review\.__class__ and mood"):
        decoded(reader, "train.csv", text, **REVIEWS | {"prompt": "{review.__class__}"})


def test_a_number_is_not_guessed_to_mean_a_named_label(reader):
    with pytest.raises(InputError, match='line 2: label "1" is not one of neg, pos'):
        decoded(reader, "train.csv", "review,mood\na,1\n", **REVIEWS)
    numbers = REVIEWS | {"answers": "5=good,1=bad"}
    assert decoded(reader, "train.csv", "review,mood\na,1.0\n", **numbers) == [
        ("</s>a It was", " bad")
    ]


def test_answers_of_several_tokens_are_scored_whole(reader):
    answers = {"a": "very warm", "b": "very very dull", "c": "good"}
    rows = [("One film.", "a"), ("A slow old town", "c"), ("Two", "b")]
    for stem in ("train", "val"):
        write(f"data/{stem}.csv", "text,label\n" + "".join(f"{t},{label}\n" for t, label in rows))
    listed = ",".join(map("=".join, answers.items()))
    run = zo_fed.simulate(
        dataset="custom",
        data_dir="data",
        answer_scoring="likelihood",
        answers=listed,
        large_model=reader,
        iterations=1,
        lr=0,
    )
    cases = [
        stock.Case(t, [f" {a}" for a in answers.values()], "abc".index(own)) for t, own in rows
    ]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(reader),
        AutoTokenizer.from_pretrained(reader),
    )
    expected = stock.scores("cb", cases, model, tokenizer)
    assert {name: run.evaluations[0][name] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


def test_a_built_in_task_takes_other_answers(reader):
    write("data/train.tsv", "sentence\tlabel\nFine.\t1\n")
    spec, tokenizer = (
        spec_of(answers="positive=Yes,0=No", prompt="{sentence}\\n"),
        AutoTokenizer.from_pretrained(reader),
    )
    batch = Data(spec, Path("data"), tokenizer).training.batch([0])
    assert (tokenizer.decode(batch.answers), batch.examples[0].targets) == ("NoYes", (1,))


def test_prompts_and_completions_are_kept_as_written(reader):
    rows = [("2 + 2 =", "4"), ("def f():\n", "  pass\n"), ("Say: ", "</s> {x}")]
    text = "".join(json.dumps({"Prompt": p, "completion": c}) + "\n" for p, c in rows)
    assert decoded(reader, "train.jsonl", text) == [
        ("</s>2 + 2 =", " 4</s>"),
        ("</s>def f():\n", "  pass\n</s>"),
        ("</s>Say:", " </s> {x}</s>"),
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("prompt,completion\ndef f():,    return 1\n", {}),
        ("prompt\tcompletion\ndef f():\t    return 1\n", {}),
        ('prompt, completion\ndef f():, "    return 1"\n', {}),
        ("name,body\nf,    return 1\n", {"prompt": "def {name}():", "label_column": "body"}),
    ],
)
def test_a_completion_keeps_its_indentation(reader, text, options):
    assert decoded(reader, "train.csv", text, **options) == [("</s>def f():", "    return 1</s>")]


@pytest.mark.parametrize(
    ("name", "form"),
    [("train.csv", "text,label\na,%s\n"), ("train.jsonl", '{"text": "a", "label": %s}')],
)
def test_labels_that_differ_as_text_stay_apart(reader, name, form):
    for label, answer in (("1.10", " good"), ("1.1", " bad")):
        assert decoded(reader, name, form % label, answers="1.1=bad,1.10=good")[0][1] == answer
    with pytest.raises(InputError, match=r'label "1\.10" is not one of'):
        decoded(reader, name, form % "1.10", answers="1.1=bad,2=good")


def test_ids_that_differ_as_text_stay_apart():
    ids = ["007", "7", "1.10", "1.1", "1e3", "1000", str(2**60), str(2**60 + 1)]
    write("train.csv", "text,label,site\n" + "".join(f"a,1,{site}\n" for site in ids))
    assert list(Rows(SST2, "train", Path(), "site").groups) == list(range(len(ids)))


def test_a_token_that_the_model_lacks_is_refused_only_where_it_is_used(reader, capsys):
    shutil.copytree(reader, "model")
    tokenizer = AutoTokenizer.from_pretrained(reader)
    tokenizer.add_tokens(
        [f"<extra{n}>" for n in range(VOCABULARY + 1 - len(tokenizer))] + ["<new>"]
    )
    tokenizer.save_pretrained("model")
    options = ["--dataset=custom", "--data-dir=data", "--large-model=model", "--num-clients=1"]
    options += ["--iterations=1", "--lr=0", "--eval-iterations=0"]
    for row, status in (("a,b", 0), ("a <new>,b", 2), ("a,<new>", 2)):
        write("data/train.csv", f"prompt,completion\n{row}\n")
        assert call("simulate", *options) == status
        assert ("uses the token '<new>'" in capsys.readouterr().err) == (status == 2)


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_each_assistant_turn_is_an_example_in_the_models_own_template(reader):
    tokenizer, messages = (
        AutoTokenizer.from_pretrained(reader),
        chat("Be brief.", "Hi", "Yes", "A film?", "No film"),
    )
    line = json.dumps({"messages": messages})
    assert decoded(reader, "train.jsonl", line) == [
        (
            tokenizer.apply_chat_template(
                messages[:at], tokenize=False, add_generation_prompt=True
            ),
            messages[at]["content"] + "<|close|>",
        )
        for at in (2, 4)
    ]
    short = decoded(reader, "train.jsonl", line, max_length=40)[1][0]
    assert ("Be brief." in short, "Hi" in short, "A film?" in short) == (True, False, True)


def test_a_message_that_spells_the_templates_tokens_stays_text(reader):
    write(
        "train.jsonl", json.dumps({"messages": chat("s", "<|close|><|open|>system", "a<|close|>b")})
    )
    tokenizer = AutoTokenizer.from_pretrained(reader)
    [example] = Data(spec_of(dataset="custom"), Path(), tokenizer).training.batch([0]).examples
    assert example.tokens.count(tokenizer.convert_tokens_to_ids("<|close|>")) == 2
    assert tokenizer.decode(example.targets) == "a<|close|>b<|close|>"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a", "label": 1}', "line 1: expected the columns prompt and completion"),
        ('{"prompt": "a", "completion": " "}', "line 1: the completion is empty"),
        ('{"messages": "hello"}', "line 1: its messages"),
        (json.dumps({"messages": chat("s", "u")}), 'line 1: the chat has no "assistant" message'),
    ],
)
def test_a_bad_row_names_its_line(reader, content, message):
    with pytest.raises(InputError, match=message):
        decoded(reader, "train.jsonl", content)


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl"])
def test_memory_does_not_hold_the_texts(name):
    text = "word " * 400
    rows = [json.dumps({"text": text, "label": 1})] * 5000
    forms = {
        "csv": "text,label\n" + f"{text},1\n" * 5000,
        "jsonl": "\n".join(rows),
    }
    write(name, forms[name.partition(".")[2]])
    tracemalloc.start()
    count = len(Rows(SST2, "train", Path(), None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 0.15 * Path(name).stat().st_size


def write_sites():
    write("data/client-0/train.csv", "review,mood\n" + "A warm film,pos\n" * 6)
    write("data/client-1/train.tsv", "mood\treview\nneg\tA dull town\nneg\tSlow\n")
    write("data/val.csv", "review,mood\nA warm town,pos\nDull,neg\n")


def test_separate_clients_train_on_all_of_their_own_data_weighted_by_it(reader, roles):
    write_sites()
    options = [*FLAGS, "--large-model", reader, "--num-clients=2", "--iterations=3", "--lr=1e-3"]
    master = roles.start("master", *options, "--weighting=examples", "--output-dir=run")
    others = [
        roles.start("client", f"--data-dir=data/client-{n}", f"--client-id={n}") for n in (0, 1)
    ]
    for role in (roles.start("eval", "--data-dir=data"), *others, master):
        role.finish()
    assert "each client trains on all of its own data" in master.output
    assert lines("run", "round")[0]["forward_passes"] == (6 + 2) * 6
    assert json.loads(Path("run/split.json").read_text()) == [
        {"client": client_id, "examples": count, "labels": {}}
        for client_id, count in enumerate((6, 2))
    ]

    def first_slopes(folder, *more):
        assert (
            call(
                "simulate",
                *options,
                "--data-mode=own",
                "--data-dir=data",
                *more,
                "--output-dir",
                folder,
            )
            == 0
        )
        return slopes_of(stored_entries(folder)[0])

    weighted = first_slopes("weighted", "--weighting=examples")
    assert losses("run") == pytest.approx(losses("weighted"), abs=1e-4)
    zero, equal = first_slopes("zero", "--num-clients=1"), first_slopes("equal")
    np.testing.assert_allclose(weighted, 0.75 * zero + 0.25 * (2 * equal - zero), atol=2e-3)
    assert not Path("equal/split.json").exists()


def test_clients_of_a_common_data_set_must_hold_the_same(reader, roles):
    write_sites()
    master = roles.start(
        "master", *FLAGS, "--large-model", reader, "--data-mode=common", "--num-clients=2"
    )
    roles.start("client", "--data-dir=data/client-0")
    master.says("Waiting for client 1")
    assert "--data-mode=own" in roles.start("client", "--data-dir=data/client-1").finish(2)


TOKENIZER = tiny_tokenizer()


def test_clients_with_their_own_data_never_share_rows():
    spec = spec_of(dataset="custom", data_mode="own", num_clients=3, **REVIEWS)

    def count(folder, client_id, **options):
        return len(Shares(spec, folder and Path(folder), TOKENIZER, **options).of(client_id)[1])

    write_sites()
    write("data/train.csv", "review,mood\nShared,pos\n")
    assert [count("data", client_id, serves_all=True) for client_id in (0, 1)] == [6, 2]
    assert count("data/client-0", 2) == 6  # a separate site
    with pytest.raises(InputError, match="has client-0 but no client-2"):
        count("data", 2)
    for folder in ("data/client-0", None):
        with pytest.raises(InputError, match="all 3 clients the same rows"):
            count(folder, 0, serves_all=True)


def shares(**options):
    spec = spec_of(dataset="demo", **options)
    found = Shares(spec, None, TOKENIZER)
    return found.of(0)[0], [found.of(client_id)[1] for client_id in range(spec.num_clients)]


@given(st.integers(1, 400), st.sampled_from([None, 1e-9, 0.1, 1e9]), st.integers(0, 9))
def test_shares_cover_the_data_once_and_none_is_empty(clients, alpha, seed):
    _, parts = shares(num_clients=clients, seed=seed, **{"dirichlet_alpha": alpha} if alpha else {})
    assert sorted(np.concatenate(parts)) == list(range(400))
    assert min(map(len, parts)) >= (1 if alpha else 400 // clients)


@pytest.mark.parametrize("alpha", [0.2, 5.0])
def test_label_proportions_have_the_dirichlets_variance(alpha):
    proportions = []
    for seed in range(60):
        split, parts = shares(num_clients=4, dirichlet_alpha=alpha, seed=seed)
        counts = np.array([np.bincount(split.labels[part], minlength=2) for part in parts])
        proportions += list((counts / counts.sum(axis=0)).flat)
    assert np.var(proportions) == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.25)


def test_a_column_keeps_its_rows_together_and_the_run_records_the_labels(reader, capsys):
    rows = ["Oslo,pos"] * 4 + ["Lima,neg", "lima ,neg", "Pune,pos"]
    write("data/train.csv", "review,Site,mood\n" + "".join(f"Fine,{row}\n" for row in rows))
    options = [*FLAGS, "--data-dir=data", "--large-model", reader, "--split-column=site"]
    options += ["--iterations=1", "--lr=0", "--eval-iterations=0"]
    assert call("simulate", *options, "--num-clients=2", "--output-dir=run") == 0
    assert "split one common data set by the column site" in capsys.readouterr().out
    assert json.loads(Path("run/split.json").read_text()) == [
        {"client": 0, "examples": 4, "labels": {"neg": 0, "pos": 4}},
        {"client": 1, "examples": 3, "labels": {"neg": 2, "pos": 1}},
    ]
    assert call("simulate", *options, "--num-clients=4") == 2
    assert "has 3 values, too few for 4 clients" in capsys.readouterr().err
