"""The commands: what each takes and does. Heavy imports wait until its options are good."""

import argparse
import json
import os
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from zo_fed.config.grid import read_grid
from zo_fed.config.local import Local
from zo_fed.config.sources import REPLAY_OPTIONS, check_paths
from zo_fed.config.spec import Given
from zo_fed.launch.signals import interrupt, on_signal, run_until_signalled
from zo_fed.report import footer
from zo_fed.report.waits import waiting
from zo_fed.zo.options import RunOptions


def _serve(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.launch.master import serve

    run_until_signalled(serve(given, local, arguments.typed, launching=arguments.command == "run"))


def _join(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    def leave() -> None:
        footer.show("wait", None)
        os.write(2, f"Stopped. To join again: {shlex.join(arguments.typed)}\n".encode())
        os._exit(1)  # without waiting for the passes under way

    with on_signal(leave):
        from zo_fed.launch.participant import join

        join(given, local, evaluator=arguments.command == "eval")


def _simulate(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.launch.simulation import simulate

    with on_signal(interrupt):
        simulate(given, local, arguments.typed)


def _sweep(arguments: argparse.Namespace, *_: object) -> None:
    runs, folder = read_grid(arguments.file, arguments.flags)
    for given, local in runs.values():
        check_paths(given, local)
    from zo_fed.launch.sweep import sweep

    with on_signal(interrupt):
        sweep(runs, folder, arguments.typed)


def _report(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.launch.report import report

    report(arguments.run_dir, arguments.out)


def _status(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.launch.status import run_status
    from zo_fed.report.status import describe

    status = run_status(arguments.run_dir, local)
    print(json.dumps(status) if arguments.json else describe(status))


def _provision(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.rpc.provision import EVALUATOR, MASTER, provision

    count = given.values.get("num_clients", RunOptions().num_clients)
    folder, clients = arguments.dir, [f"client-{id}" for id in range(count)]
    provision(folder, [MASTER, EVALUATOR, *clients])
    listed = " to ".join(sorted({clients[0], clients[-1]}))
    print(f"Wrote {folder}/{MASTER}, {EVALUATOR} and {listed}.")
    print("Give each role its own folder and no other, and name that with --credentials.")


def _score(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    with waiting("Loading PyTorch"):
        from zo_fed.checkpoints.scoring import score_checkpoint

    print(json.dumps(score_checkpoint(arguments.run_dir, arguments.round, given, local)))


def _export(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    with waiting("Loading PyTorch"):
        from zo_fed.checkpoints.export import export_checkpoint

    run, out = arguments.run_dir, arguments.out_dir
    with on_signal(interrupt):
        forms = {"merge": arguments.merge, "adapter": arguments.adapter}
        round = export_checkpoint(run, out, arguments.round, given, local, **forms)
    print(f"Exported round {round} to {arguments.out_dir}")


@dataclass(frozen=True)
class Command:
    help: str
    action: Callable[[argparse.Namespace, Given, Local], None]
    options: Collection[str] | None = None  # None is all
    # Those beside the options, by name, with what `add_argument` takes for each.
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: _CONFIG)
    loads_model: bool = True


def _round(text: str) -> int | Literal["best"]:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'"{text}" is neither a round nor "best"')
    return "best" if text == "best" else int(text)


def _folder(name: str, **more: Any) -> dict[str, dict[str, Any]]:
    return {name: {"type": Path, "metavar": name.upper(), **more}}


_CONFIG: Mapping[str, Mapping[str, Any]] = {
    "--config": {"type": Path, "metavar": "FILE", "help": "YAML, with the flags' names as keys."}
}
_CHECKPOINT = _folder("run_dir") | {
    "--round": {"type": _round, "metavar": "N|best", "help": "Default: the last."}
}
_SCORE = (
    "dataset",
    "data_dir",
    "prompt",
    "answers",
    "label_column",
    "max_length",
    "max_new_tokens",
    "eval_examples",
    "eval_seed",
    "test_batch_size",
    "memory_budget",
    "max_memory",
)
COMMANDS = {
    "run": Command("Master, clients and evaluator as local processes over gRPC.", _serve),
    "master": Command("Sample clients, aggregate and keep the ledger.", _serve, loads_model=False),
    "client": Command("Measure slopes on this machine's data.", _join),
    "eval": Command("Score checkpoints as the run reaches them.", _join),
    "simulate": Command("The same run in one process, on one copy of the model.", _simulate),
    "sweep": Command(
        "Simulate a grid of options and seeds, and report it. The same command resumes.",
        _sweep,
        arguments=_folder("file", help="A config in which a list gives a run for each value."),
    ),
    "report": Command(
        "Write a page and figures that compare runs, live or not.",
        _report,
        (),
        _folder("run_dir", nargs="+", help="A run folder, or a folder of them.")
        | {
            "--out": {
                "type": Path,
                "default": "report",
                "metavar": "DIR",
                "help": "Default: report.",
            }
        },
    ),
    "status": Command(
        "Show a run's round and speed, and each participant's state and lag.",
        _status,
        ("rpc_master_addr", "rpc_master_port", "credentials", "insecure"),
        _folder("run_dir", nargs="?", help="Default: the run whose master is at the address.")
        | {"--json": {"action": "store_true", "help": "Print it as JSON."}},
    ),
    "provision": Command(
        "Write credentials for the master, each client and the evaluator.",
        _provision,
        ("num_clients",),
        {**_folder("dir"), **_CONFIG},
        loads_model=False,
    ),
    "score": Command(
        "Score a checkpoint. Options default to the run's.",
        _score,
        REPLAY_OPTIONS + _SCORE,
        _CHECKPOINT,
    ),
    "export": Command(
        "Write a checkpoint as a folder that from_pretrained loads.",
        _export,
        REPLAY_OPTIONS,
        _CHECKPOINT
        | _folder("out_dir")
        | {
            "--merge": {
                "action": "store_true",
                "help": "With LoRA: whole weights, not an adapter.",
            },
            "--adapter": {
                "action": "store_true",
                "help": "Without LoRA: the change to the base model, as a PEFT adapter.",
            },
        },
    ),
}
