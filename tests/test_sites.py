"""Sites with their own files: labels, scores, early stopping, and coming and going."""

import json
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from transformers import AutoTokenizer

import zo_fed
from benchmarks.roles import take_at_least
from tests.commands import call, lines, wait_until
from tests.roles import kill
from tests.specs import spec_of, stored_spec
from zo_fed.participant.session import Participant
from zo_fed.tasks.shares import Shares

OWN = ["--device=cpu", "--threads=1"]
WORDS = {"late_delivery": "slow", "Billing, refunds": "warm", "login": "dull", "other": "old"}


def rows(labels, count):
    return [
        {"text": f"A {WORDS[labels[n % len(labels)]]} film {n}", "label": labels[n % len(labels)]}
        for n in range(count)
    ]


def write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(map(json.dumps, records)))


@pytest.fixture
def sites():
    """Each lacks some labels. The last two have one file alone."""
    names = list(WORDS)
    for id, labels in enumerate([names[:2], names[1:3], names[2:], names[:1]]):
        write(
            f"data/client-{id}/{'train' if id < 2 else 'tickets'}.jsonl", rows(labels, 20 + 10 * id)
        )
        if id < 2:
            write(f"data/client-{id}/val.jsonl", rows(labels, 5 + id))
    return ["--dataset=custom", "--answers=auto", "--eval-iterations=2", "--lr=1e-3"]


def test_pooled_scores_are_those_of_all_rows_and_each_site_has_its_own(sites, reader, one_figure):
    options = [*sites, "--data-dir=data", "--large-model", reader, "--num-clients=2"]
    assert call("simulate", *options, "--iterations=2", "--output-dir=run") == 0
    assert stored_spec("run").labels == '"Billing, refunds",late_delivery,login'
    best = json.loads(Path("run/summary.json").read_text())["best_eval"]
    predicted = [zo_fed.predict("run", f"data/client-{id}/val.jsonl", "best") for id in (0, 1)]
    for site, own in zip(best["sites"], predicted, strict=True):
        assert site["accuracy"] == pytest.approx(
            np.mean([r["label"] == r["prediction"] for r in own])
        )
    every = [*predicted[0], *predicted[1]]
    pairs = [row["label"] for row in every], [row["prediction"] for row in every]
    loss = -np.mean(np.log([row[f"probability_{row['label']}"] for row in every]))
    assert (best["examples"], best["loss"]) == (11, pytest.approx(loss, abs=1e-3))
    assert best["macro_f1"] == pytest.approx(metrics.f1_score(*pairs, average="macro"))
    assert best["confusion"] == metrics.confusion_matrix(*pairs).tolist()
    expected = metrics.precision_recall_fscore_support(*pairs, zero_division=0)
    for name, values in zip(("precision", "recall"), expected, strict=False):
        assert [own[name] or 0 for own in best["classes"]] == pytest.approx(values)
    assert call("report", "run") == 0
    page = Path("report/index.html").read_text()
    assert all(text in page for text in ("own rows", "Precision", "Billing, refunds"))


def test_the_evaluators_labels_count_too_and_a_private_run_tells_none(reader, roles, capsys):
    write("a/train.jsonl", rows(["login"], 4))
    write("b/val.jsonl", rows(["other", "login"], 4))
    run = ["--dataset=custom", "--answers=auto", "--large-model", reader, "--lr=0.001"]
    master = roles.start("master", *run, "--num-clients=1", "--iterations=1", "--output-dir=run")
    for role in (
        roles.start("client", "--data-dir=a"),
        roles.start("eval", "--data-dir=b"),
        master,
    ):
        role.finish()
    assert stored_spec("run").labels == "login,other"
    for leak in (run, ["--eval-on=clients"], ["--hold-out"]):
        assert call("master", *leak, "--dp-epsilon=1", "--lr=1") == 2
        assert "would reveal" in capsys.readouterr().err


def test_labelled_rows_without_answers_are_told_of_auto(sites, reader, capsys):
    assert call("simulate", "--dataset=custom", "--data-dir=data", "--large-model", reader) == 2
    assert "--answers=auto" in capsys.readouterr().err


def test_a_site_is_added_and_another_shut_out_while_the_run_goes_on(sites, reader, roles, capsys):
    assert call("provision", "keys", "--authority-only") == 0

    def admitted(name):
        assert call("request", name) == 0
        assert call("client", f"--credentials={name}") == 2
        assert "is not signed yet" in capsys.readouterr().err
        shutil.copytree(name, f"inbox/{name}", ignore=shutil.ignore_patterns("*.key"))
        assert call("sign", "keys", f"inbox/{name}/request.csr", name) == 0
        shutil.copytree(f"inbox/{name}", name, dirs_exist_ok=True)
        return f"--credentials={name}"

    def site(id):
        own = admitted(f"client-{id}"), f"--data-dir=data/client-{id}", f"--output-dir=out-{id}"
        return roles.start("client", *OWN, *own, prepare=partial(take_at_least, 0.02))

    def scored_by(ids):
        wait_until(lambda: any(line["clients"] == ids for line in lines("run", "eval")), 60)

    run = [
        *sites,
        admitted("master"),
        "--large-model",
        reader,
        "--num-clients=3",
        "--output-dir=run",
    ]
    run += [
        "--secure-aggregation",
        "--eval-on=clients",
        "--iterations=10000",
        "--train-batch-size=2",
    ]
    master, clients = roles.start("master", *run), [site(id) for id in range(3)]
    scored_by([0, 1, 2])
    assert "Found 4 labels" in master.output
    clients.append(site(3))
    scored_by([0, 1, 2, 3])
    wait_until(lambda: len(lines("run", "round")[-1]["clients"]) == 4)
    assert call("revoke", "master", "client-1") == 0
    assert "its certificate is revoked" in clients.pop(1).finish(2)
    shut_out_by = len(lines("run", "round")) + 1
    scored_by([0, 2, 3])
    assert call("status", "run", "--credentials=client-1") == 2
    assert call("status", "run") == 0
    assert "shut out" in capsys.readouterr().out

    master.signal(signal.SIGTERM)
    master.finish(1)
    master = roles.start("master", *run, f"--iterations={len(lines('run', 'round')) + 3}")
    assert "revoked" in roles.start("client", "--credentials=client-1").finish(2)
    for role in (master, *clients):
        role.finish()
    assert stored_spec("run").num_clients == 4
    assert {tuple(line["clients"]) for line in lines("run", "round")[shut_out_by:]} <= {
        (0, 2, 3),
        (),
    }
    own = json.loads(Path("out-3/logs/client-3-scores.jsonl").read_text().splitlines()[-1])
    assert (own["examples"], lines("run", "eval")[-1]["examples"]) == (5, 5 + 4 + 5)
    assert not [*Path("keys").rglob("tls.key"), *Path("inbox").rglob("*.key")]


def test_the_evaluator_keeps_scoring_when_a_client_is_added(sites, reader, roles):
    run = [*sites, "--labels", ",".join(f'"{name}"' for name in WORDS), "--large-model", reader]
    master = roles.start(
        "master", *run, "--num-clients=1", "--iterations=10000", "--output-dir=run"
    )
    roles.start("eval", *OWN, "--data-dir=data/client-0", "--num-clients=1")
    roles.start("client", *OWN, "--data-dir=data/client-0", prepare=partial(take_at_least, 0.02))
    master.says("eval of round 2")
    assert "a new one must be client 1" in roles.start("client", "--client-id=2").finish(2)
    roles.start("client", *OWN, "--data-dir=data/client-1", "--client-id=1")
    wait_until(lambda: any(line["clients"] == [1] for line in lines("run", "round")), 60)
    now = len(lines("run", "round"))
    wait_until(lambda: lines("run", "eval")[-1]["round"] > now, 60)


def test_patience_ends_a_run_after_its_best_round_and_it_stays_ended(tiny, capsys):
    options = {"large_model": tiny, "dataset": "demo", "lr": 0.01, "eval_iterations": 1}
    options |= {"best_by": "loss", "iterations": 40, "eval_examples": 32, "output_dir": "run"}
    run = zo_fed.simulate(patience=2, **options)
    scores = [line["loss"] for line in run.evaluations]
    best = next(n for n in range(40) if scores[n] == min(scores[: n + 3]))
    assert (run.summary["rounds"], run.summary["best_eval"]["round"]) == (best + 2, best)
    assert zo_fed.simulate(patience=2, **options).summary == run.summary
    capsys.readouterr()
    assert call("score", "run", "--classes") == 0
    scored = json.loads(capsys.readouterr().out)
    assert (scored["round"], scored["confusion"]) == (best, run.summary["best_eval"]["confusion"])
    assert zo_fed.simulate(patience=3, **options).summary["rounds"] > best + 2
    with pytest.raises(zo_fed.InputError, match="not one of this run's metrics: loss, accuracy"):
        zo_fed.simulate(**options | {"best_by": "rouge_l", "output_dir": "other"})


@pytest.mark.parametrize(("weights", "share"), [(None, 0.1), ("balanced", 0.5), ("Login=3", 0.25)])
def test_class_weights_set_how_often_a_class_is_drawn(reader, weights, share):
    write("train.jsonl", rows(["login"] + ["other"] * 9, 100))
    options = {
        "dataset": "custom",
        "labels": "login,other",
        "num_clients": 1,
        "train_batch_size": 20,
    }
    spec = spec_of(class_weights=weights, batch_order="epochs", **options)
    shares = Shares(spec, Path(), AutoTokenizer.from_pretrained(reader))
    drawn = Counter(q.label for n in range(1, 91) for q in shares.batch(n, 0, 0).questions)
    assert drawn[0] / drawn.total() == pytest.approx(share)


def die_when_asked_for_labels():
    Participant._obey = lambda *_: kill(None)


def test_a_site_shut_out_before_it_lists_its_labels_is_not_waited_for(sites, reader, roles):
    assert call("provision", "keys", "--num-clients=3") == 0
    run = [*sites, f"--large-model={reader}", "--eval-on=clients", "--iterations=2"]
    master = roles.start("master", *run, "--credentials=keys", "--output-dir=run")

    def site(id, **more):
        own = f"--credentials=keys/client-{id}", f"--data-dir=data/client-{id}"
        return roles.start("client", *OWN, *own, **more)

    clients = [site(0), site(1)]
    site(2, prepare=die_when_asked_for_labels).finish(-signal.SIGKILL)
    assert call("revoke", "keys", "client-2") == 0
    for role in (master, *clients):
        role.finish(seconds=60)
    assert "Found 3 labels" in master.output
