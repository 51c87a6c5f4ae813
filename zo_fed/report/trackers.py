"""Send a run's metrics to MLflow or to Weights & Biases, through their own clients.

A thread of its own talks to the service, so that a slow or absent one never holds up a round.
"""

import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from zo_fed.errors import first_line, require
from zo_fed.report.records import scalars_of

log = logging.getLogger(__name__)

Line = Mapping[str, Any]
_PROJECT = "zo-fed"
# How long a run that is over waits for its last lines to be sent.
_SECONDS_TO_FINISH = 60


class _Mlflow:
    def __init__(self, mlflow: Any, folder: Path, run: str, options: Line) -> None:
        self._entities, self._client = mlflow.entities, mlflow.MlflowClient()
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.zo_fed_run = '{run}'"):
            self._id, self.sent = earlier[0].info.run_id, earlier[0].data.metrics
            client.update_run(self._id, "RUNNING")
            return
        created = client.create_run(experiment, tags={"zo_fed_run": run}, run_name=folder.name)
        self._id, self.sent = created.info.run_id, {}
        client.log_batch(
            self._id, params=[self._entities.Param(k, str(v)) for k, v in options.items()]
        )

    def send(self, lines: Sequence[Line]) -> None:
        now = int(1000 * time.time())
        metrics = [
            self._entities.Metric(name, value, now, line["round"])
            for line in lines
            for name, value in scalars_of(line).items()
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


class _Wandb:
    def __init__(self, wandb: Any, folder: Path, run: str, options: Line) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=folder.name,
            id=run,
            resume="allow",
            dir=folder,
            config=options,
            # Only the metrics and the options were asked for, and not the terminal or the machine.
            settings=wandb.Settings(
                console="off",
                silent=True,
                x_disable_meta=True,
                x_disable_stats=True,
                disable_git=True,
                x_save_requirements=False,
            ),
        )
        self.sent = dict(self._run.summary)
        for group in ("train", "eval"):  # a score may come after later rounds
            self._run.define_metric(f"{group}/*", step_metric=f"{group}/round")

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log(scalars_of(line))

    def finish(self, finished: bool) -> None:
        self._run.finish(0 if finished else 1)


class Tracker:
    """A run that resumes goes on in the service's same run, with the lines that it lacks."""

    def __init__(self, service: str, folder: Path, run: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._library = require(service, service, f"--report-to={service}")
        self._service, self._folder, self._run = service, folder, f"{run:08x}"
        self._queue: SimpleQueue[Line | bool] = SimpleQueue()  # which ends with `finished`
        self.started: threading.Thread | None = None

    def start(self, options: Line, earlier: Iterable[Line]) -> None:
        for line in earlier:
            self.add(line)
        self.started = threading.Thread(target=self._work, args=[options], daemon=True)
        self.started.start()

    def add(self, line: Line) -> None:
        if not self.started or self.started.is_alive():
            self._queue.put(line)

    def stop(self, *, finished: bool) -> None:
        if self.started:
            self._queue.put(finished)
            self.started.join(_SECONDS_TO_FINISH if finished else 2)
            if finished and self.started.is_alive():
                self._warn("it is too slow")

    def _work(self, options: Line) -> None:
        try:
            kind = _Mlflow if self._service == "mlflow" else _Wandb
            service = kind(self._library, self._folder, self._run, options)
            sent = service.sent
            last = {"round": sent.get("train/round", -1), "eval": sent.get("eval/round", -1)}
            while True:
                items = [self._queue.get() for _ in range(min(100, self._queue.qsize() or 1))]
                lines = [line for line in items if not isinstance(line, bool)]
                service.send([line for line in lines if line["round"] > last[line["event"]]])
                if isinstance(items[-1], bool):
                    return service.finish(items[-1])
        except Exception as error:  # each service raises types of its own
            self._warn(first_line(error))

    def _warn(self, reason: str) -> None:
        log.warning(
            "%s is not getting all the metrics (%s). The run folder has them, and the same command "
            "with the same --output-dir sends the rest.",
            *(self._service, reason),
        )
