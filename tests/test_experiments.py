"""The usual rows of a paper's table: zero-shot, few shots, demonstrations and a test split."""

import json
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import zo_fed
from tests.commands import call, finish, lines, wait_until
from tests.models import sentences
from tests.samples import write_hub
from tests.specs import spec_of
from zo_fed.errors import InputError
from zo_fed.tasks.catalog import TASKS
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.data import Data
from zo_fed.tasks.options import DATASETS
from zo_fed.tasks.rows import Rows
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.templates import fill

DEMO = sentences(TASKS["demo"], "train")
QUICK = {"device": "cpu", "threads": 1, "quiet": True}


def write(split, rows, folder="data"):
    Path(folder).mkdir(exist_ok=True)
    rows = [row if isinstance(row, dict) else {"sentence": row[0], "label": row[1]} for row in rows]
    Path(folder, f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def texts_of(split, tokenizer):
    return [
        tokenizer.decode(example.tokens[1:]) for example in split.batch(range(len(split))).examples
    ]


@pytest.fixture(scope="module")
def tokenizer(reader):
    return AutoTokenizer.from_pretrained(reader)


@pytest.mark.parametrize(
    ("task", "row", "prompt", "target"),
    [
        ("sst5", {"text": "fine", "label": 3, "label_text": "positive"}, "fine It was", "good"),
        (
            "trec",
            {"text": "Who?", "label": 4, "label_coarse": 3, "label_coarse_original": "HUM"},
            "Question: Who?\nType:",
            "human",
        ),
        (
            "snli",
            {"premise": "A.", "hypothesis": "B.", "label": 2},
            "A. Does it follow that: B.",
            "No",
        ),
        (
            "mnli",
            {"premise": "A.", "hypothesis": "B.", "label": 1, "idx": 0},
            "A. Does it follow that: B.",
            "Maybe",
        ),
        (
            "banking77",
            {"text": "Help", "label": 11, "label_text": "card_arrival"},
            "Help\nTopic:",
            "card arrival",
        ),
        (
            "e2e",
            {"meaning_representation": "name[A]", "human_reference": "It is A."},
            "name[A] =>",
            ("It is A.",),
        ),
        (
            "dolly",
            {
                "instruction": "Sum up.",
                "context": "Text",
                "response": "Done",
                "category": "summarization",
            },
            "### Instruction:\nSum up.\n\n### Input:\nText\n\n### Response:\n",
            ("Done",),
        ),
    ],
)
def test_the_hubs_columns_give_the_prompt_and_its_answer(
    task, row, prompt, target, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    unagreed = [row | {"label": -1}] if task == "snli" else []
    write_hub((own := TASKS[task]).source, [row, *unagreed])
    [found] = Rows(own, "train", None, None)
    assert fill(own.prompt, found.texts)[0] == prompt
    assert (list(own.answers.values())[found.target] if own.answers else found.target) == target


def test_a_masked_model_gets_mezos_templates():
    write("train", [{"premise": "A dog runs.", "hypothesis": "It moves.", "label": "entailment"}])
    task = task_of(spec_of(dataset="snli"), "masked")
    [row] = Rows(task, "train", Path("data"), None)
    assert fill(task.prompt, row.texts | {"mask": "<mask>"})[0] == "A dog runs? <mask>, it moves."
    assert list(task_of(spec_of(), "masked").answers.values()) == ["terrible", "great"]
    own = task_of(spec_of(prompt="{sentence} So", answers="0=sad,1=glad"), "masked")
    assert (own.prompt, list(own.answers.values())) == ("{sentence} So {mask}", ["sad", "glad"])


def test_dolly_is_skewed_by_category_and_cuts_long_responses(tokenizer):
    rows = [
        {
            "instruction": f"Say {n}",
            "context": "",
            "response": "word " * 400,
            "category": "abcd"[n % 4],
        }
        for n in range(200)
    ]
    write("train", rows)
    shares = Shares(
        spec_of(dataset="dolly", dirichlet_alpha=0.01, max_length=100), Path("data"), tokenizer
    )
    split, _ = shares.of(0)
    owners = [
        {id for id in range(3) if (split.labels[shares.of(id)[1]] == n).sum() > 2} for n in range(4)
    ]
    assert list(map(len, owners)) == [1] * 4
    assert not spec_of(dataset="dolly").iid
    batch = split.batch([0])
    assert (len(batch.examples[0].targets), batch.cut) == (50, 1)


def test_shots_are_so_many_of_each_class_and_follow_the_seed(tokenizer):
    def drawn(**options):
        split = Data(
            spec_of(dataset="demo", shots=5, max_length=200, **options), None, tokenizer
        ).training
        assert Counter(split.labels.tolist()) == {0: 5, 1: 5}
        return dict(zip(texts_of(split, tokenizer), split.labels, strict=True))

    assert drawn() == drawn() != drawn(seed=1)
    assert drawn().items() <= {(f"{text} It was", label) for text, label in DEMO}
    with pytest.raises(
        InputError, match=r'--shots=999, but there are only \d+ examples of the class "negative"'
    ):
        len(Data(spec_of(dataset="demo", shots=999), None, tokenizer).training)


def test_demonstrations_precede_every_prompt_and_are_not_trained_on(tokenizer):
    write("train", [(f"film {{{n}}}", int(n > 1)) for n in range(8)])
    write("validation", [("unseen", 0)])
    data = Data(spec_of(demonstrations=4), Path("data"), tokenizer)
    [scored] = texts_of(data.validation, tokenizer)
    *shown, last = scored.split("\n\n")
    assert last == "unseen It was"
    assert Counter(text.rpartition(" ")[2] for text in shown) == {"bad": 2, "good": 2}
    trained = [
        text.removeprefix(scored.removesuffix(last)) for text in texts_of(data.training, tokenizer)
    ]
    every = [f"film {{{n}}} It was" for n in range(8)]
    assert sorted([*trained, *(text.rpartition(" ")[0] for text in shown)]) == every


def test_a_run_of_no_rounds_is_reported_kept_and_can_go_on(tiny, capsys, one_figure):
    options = [f"--large-model={tiny}", "--dataset=demo", "--device=cpu"]
    assert call("simulate", *options, "--iterations=0", "--output-dir=runs/zero") == 0
    assert "Scored the untrained model: loss" in capsys.readouterr().out
    trained = zo_fed.simulate(
        large_model=tiny, dataset="demo", iterations=2, output_dir="runs/two", **QUICK
    )
    assert (
        json.loads(Path("runs/zero/summary.json").read_text())["final_eval"]
        == trained.evaluations[0]
    )
    assert call("report", "runs") == 0
    assert f"{100 * trained.evaluations[0]['accuracy']:.1f} %" in capsys.readouterr().out
    assert call("export", "runs/zero", "out") == 0
    assert call("simulate", *options, "--seed=1", "--output-dir=runs/zero") == 2
    assert (
        zo_fed.simulate(iterations=2, output_dir="runs/zero", **QUICK).evaluations
        == trained.evaluations
    )


@pytest.mark.parametrize("method", ["rge", "fedavg"])
def test_the_test_split_is_scored_at_the_round_that_validation_picked(
    method, tiny, start, capsys, one_figure
):
    """The validation labels are the opposite of the training's, so an early round is best."""
    write("train", DEMO[:40])
    write("validation", [(text, 1 - label) for text, label in DEMO[:40]])
    for split, folder in (("test", "data"), ("validation", "other")):
        write(split, DEMO[40:70], folder)
    options = {"large_model": tiny, "data_dir": "data", "iterations": 12, "eval_iterations": 2}
    options |= {"method": method, "lr": 0.004 if method == "rge" else 0.3, "num_clients": 1}
    if method == "rge":
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        launched = start("run", *flags, "--device=cpu", "--output-dir=launched")
    run = zo_fed.simulate(**options, **QUICK)
    best = max(run.evaluations, key=lambda line: (line["accuracy"], -line["loss"]))["round"]
    assert run.summary["test"]["round"] == best < 12
    assert call("score", run.folder, "--round=best", "--data-dir=other") == 0
    scored = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert run.summary["test"] == pytest.approx(scored | {"event": "test"}, abs=1e-5)
    assert call("report", run.folder) == 0
    assert f"{100 * scored['accuracy']:.1f} %\n" in capsys.readouterr().out
    if method == "rge":
        assert f"On the test split, at round {best}" in finish(launched)


def test_without_a_validation_file_a_tenth_is_held_out_of_training(tiny, tokenizer, capsys):
    write("train", [(f"film {n}", n % 2) for n in range(50)])
    write("test", DEMO[:4])
    first, second = (Data(spec_of(seed=seed), Path("data"), tokenizer) for seed in (1, 2))
    held, trained = (
        set(texts_of(split, tokenizer)) for split in (first.validation, first.training)
    )
    assert (len(held), len(trained), len(held | trained)) == (5, 45, 50)
    assert held == set(texts_of(second.validation, tokenizer))
    for unshared in ({"eval_iterations": 0}, {"dp_epsilon": 8, "lr": 1}, {"data_mode": "own"}):
        assert len(Data(spec_of(**unshared), Path("data"), tokenizer).training) == 50
    run = zo_fed.simulate(large_model=tiny, data_dir="data", iterations=1, **QUICK)
    assert call("score", run.folder) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["examples"] == 5


def test_an_evaluator_may_not_hold_out_rows_that_the_clients_train_on(tiny, roles):
    for split, folder in (("train", "site"), ("train", "data"), ("test", "data")):
        write(split, DEMO[:30], folder)
    roles.start(
        "master", f"--large-model={tiny}", "--num-clients=1", "--iterations=1", "--output-dir=run"
    )
    roles.start("client", "--data-dir=site", "--device=cpu")
    wait_until(lambda: lines("run", "round"))
    assert "must set the same training examples aside" in roles.start(
        "eval", "--data-dir=data", "--device=cpu"
    ).finish(2)


def test_a_test_file_without_labels_is_left_unscored(tiny):
    write("train", DEMO[:9])
    write("dev", DEMO[:9])
    write("test", [{"index": 0, "sentence": "a film"}])
    assert (
        "test"
        not in zo_fed.simulate(large_model=tiny, data_dir="data", iterations=0, **QUICK).summary
    )


def test_a_plugin_keeps_a_name_that_a_built_in_task_has_taken_since(monkeypatch):
    monkeypatch.setitem(DATASETS, "trec", None)
    zo_fed.register_task("trec", TASKS["demo"])
    DATASETS.pins.clear()
    assert task_of(spec_of(dataset="trec")).prompt == TASKS["demo"].prompt
