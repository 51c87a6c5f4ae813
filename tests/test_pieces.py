"""One suite for every piece: replay, resume, late join, and gRPC against the simulation."""

import json
import signal
from pathlib import Path

import pytest
import torch

from tests.commands import ROOT, call, lines, losses
from tests.roles import FIRED, Fault, kill
from tests.specs import FIRST_ORDER, replayed

FIVE = "--num-clients=5 --num-sample-clients=5"
ASYNC = "--aggregation-mode=async --num-sample-clients=3"
RERUN_EXACTLY = [
    "--optimizer=adam --weight-decay=0.1 --lr-schedule=cosine --warmup-iterations=2",
    "--final-num-pert=9 --lr-schedule=linear --local-update-steps=2",
    "--method=hiso --momentum=0.5 --local-update-steps=2 --compression-bits=4",
    "--method=fast --lr=0.1 --weighting=examples --no-iid --compression=none",
    f"{FIVE} --aggregation=median --byz-type=sign --compression-bits=2",
    f"{FIVE} --aggregation=trim --byz-type=trim --optimizer=adam",
    f"{FIVE} --aggregation=krum --byz-type=krum",
    "--compression=sign --num-sample-clients=3 --byz-type=gaussian",
    "--lora --method=hiso",
    f"--plugin={ROOT}/examples/aggregator.py --aggregation=geometric-median",
    f"--plugin={ROOT}/examples/estimator.py --grad-estimate-method=five-point",
]
REPLAY_EXACTLY = [
    f"{ASYNC} --commit-replies=1 --momentum=0.5",
    f"{ASYNC} --compression=quantization --optimizer=adam --final-num-pert=5",
    f"{ASYNC} --commit-replies=1 --method=fast --lr=0.1",
    "--dp-epsilon=8 --local-update-steps=2 --compression-bits=6",
]
ROUNDS = 12


def options(tiny, piece):
    short = [
        "--dataset=demo",
        "--large-model",
        tiny,
        f"--iterations={ROUNDS}",
        "--eval-iterations=4",
    ]
    small = ["--eval-examples=8", "--train-batch-size=3", "--lr=0.001"]
    small += [] if "--method=fed" in piece else ["--num-pert=3", "--mu=0.01"]
    return [*short, *small, "--device=cpu", "--threads=1", *piece.split()]


def weights_of(round):
    return replayed(Path("run"), round).weights.exact


@pytest.mark.parametrize(
    "piece", RERUN_EXACTLY + REPLAY_EXACTLY, ids=lambda p: p.replace(str(ROOT), "")
)
def test_a_piece_survives_a_killed_master_and_a_new_client(roles, tiny, piece):
    run, count = options(tiny, piece), 5 if FIVE in piece else 3
    own = [flag for flag in run if flag.startswith(("--plugin", "--device", "--threads"))]
    master = [*run, f"--min-clients={count}", "--output-dir=run"]
    first = roles.start("master", *master, fault=Fault(8, kill))
    victim = roles.start(
        "client", *own, "--client-id=0", fault=Fault(1 if "async" in piece else 3, kill)
    )
    others = [
        roles.start("client", *own, f"--client-id={client_id}") for client_id in range(1, count)
    ]
    others.append(roles.start("eval", *own))
    assert FIRED in victim.finish(-signal.SIGKILL)
    others.append(roles.start("client", *own, "--client-id=0"))
    assert FIRED in first.finish(-signal.SIGKILL)
    roles.start("master", *master).finish()

    assert [line["round"] for line in lines("run", "round")] == list(range(1, ROUNDS + 1))
    for role in others:
        assert "Rebuilding" not in role.finish()
        round, weights = role.replica()
        torch.testing.assert_close(weights, weights_of(round), atol=1e-5, rtol=0)
    base, final = weights_of(0), weights_of(None)
    assert max((final[name] - base[name]).abs().max() for name in base) > 1e-4
    if piece in RERUN_EXACTLY:
        assert call("simulate", *run, "--output-dir=simulated") == 0
        assert losses("run") == pytest.approx(losses("simulated"), abs=2e-3)


@pytest.mark.parametrize("method", FIRST_ORDER)
def test_a_baseline_resumes_and_replays(tiny, method, capsys):
    run = options(tiny, f"--method={method} --server-lr=0.01 --local-update-steps=2 --lr=0.05")
    assert call("simulate", *run, "--output-dir=unbroken") == 0
    assert call("simulate", *run, "--iterations=8", "--output-dir=run") == 0
    assert call("simulate", *run, "--output-dir=run") == 0
    assert losses("run") == pytest.approx(losses("unbroken"), abs=1e-5)
    capsys.readouterr()
    assert call("score", "run", "--round=4") == 0
    scored = json.loads(capsys.readouterr().out)["loss"]
    assert scored == pytest.approx(lines("run", "eval")[1]["loss"], abs=1e-5)
    assert scored != lines("run", "eval")[0]["loss"]
