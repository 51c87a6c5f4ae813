"""Metrics in a real local MLflow store, and in Weights & Biases' offline files."""

import sys
from pathlib import Path

import pytest

from tests.commands import call, finish, lines


def test_mlflow_gets_each_line_once_from_a_master_without_torch(flags, start, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    run = [*flags, "--output-dir=run"]
    assert call("simulate", *run, "--iterations=3", "--report-to=mlflow") == 0
    assert call("simulate", *run) == 0
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imports = finish(
        start("master", *run, "--report-to=mlflow", "--join-wait=0", "--rpc_master_port=0")
    )
    assert " mlflow\n" in imports or " mlflow." in imports
    assert " torch\n" not in imports

    from mlflow import MlflowClient

    client = MlflowClient()
    [tracked] = client.search_runs([client.get_experiment_by_name("zo-fed").experiment_id])
    assert (tracked.info.status, tracked.data.params["num_pert"]) == ("FINISHED", "3")
    for key, event, name in (
        ("train/loss", "round", "loss"),
        ("eval/accuracy", "eval", "accuracy"),
    ):
        history = sorted(
            (m.step, m.value) for m in client.get_metric_history(tracked.info.run_id, key)
        )
        assert history == [(line["round"], line[name]) for line in lines("run", event)]


def test_wandb_gets_the_metrics(flags, monkeypatch, capsys):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert call("simulate", *flags, "--output-dir=run", "--report-to=wandb") == 0
    assert "not getting" not in capsys.readouterr().err
    [file] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert file.read_bytes().count(b"train/loss") >= 8


def test_a_failing_tracker_leaves_the_run_alone_and_a_missing_one_is_named(
    flags, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://store")
    assert call("simulate", *flags, "--output-dir=run", "--report-to=mlflow") == 0
    assert "mlflow is not getting all the metrics" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert call("simulate", *flags, "--report-to=mlflow") == 2
    assert "pip install 'zo-fed[mlflow]'" in capsys.readouterr().err
