"""The commands: what each takes and does. Heavy imports wait until its options are good."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from zo_fed.config.grid import read_grid
from zo_fed.config.local import Local
from zo_fed.config.sources import PREDICT_OPTIONS, REPLAY_OPTIONS, check_paths
from zo_fed.config.spec import Given
from zo_fed.errors import InputError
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
    from zo_fed.rpc.provision import AUTHORITY_FOLDER, EVALUATOR, MASTER, provision

    count = given.values.get("num_clients", RunOptions().num_clients)
    folder, clients = arguments.dir, [f"client-{id}" for id in range(count)]
    provision(folder, [] if arguments.authority_only else [MASTER, EVALUATOR, *clients])
    if not arguments.authority_only:
        listed = " to ".join(sorted({clients[0], clients[-1]}))
        print(f"Wrote {folder}/{MASTER}, {EVALUATOR} and {listed}.")
        print("Give each role its own folder and no other, and name that with --credentials.")
    print(f"Keep {folder}/{AUTHORITY_FOLDER} safe: `zo-fed sign` admits new members with it.")


def _request(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.rpc.provision import KEY, REQUEST, request

    fingerprint = request(arguments.dir)
    print(f"Wrote {arguments.dir / KEY}, which stays here. Its fingerprint is {fingerprint}.")
    print(f"Send {arguments.dir / REQUEST} to whoever holds the federation's authority.")


def _sign(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.rpc.provision import AUTHORITY, CERTIFICATE, sign

    fingerprint = sign(arguments.keys, arguments.request, arguments.name)
    print(f"Signed the key with the fingerprint {fingerprint} as {arguments.name}.")
    print(f"Send {CERTIFICATE} and {AUTHORITY} in {arguments.request.parent} back to its owner.")


def _revoke(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.rpc.credentials import revoke

    file = revoke(arguments.keys, arguments.name)
    print(f"Added {arguments.name} to {file}. A master with these credentials now refuses it.")


def _score(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    with waiting("Loading PyTorch"):
        from zo_fed.checkpoints.scoring import score_checkpoint

    choices = {"test": arguments.test, "classes": arguments.classes}
    print(json.dumps(score_checkpoint(arguments.run_dir, arguments.round, given, local, **choices)))


def _predict(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    from zo_fed.report.sheets import check_target, write_table
    from zo_fed.tasks.files import read_records

    check_target(arguments.out)
    if not arguments.rows.is_file():
        raise InputError(f"{arguments.rows} is not a file")
    with waiting("Loading PyTorch"):
        from zo_fed.checkpoints.prediction import Predictor

    model = Predictor(arguments.model, arguments.round, given, local)
    with on_signal(interrupt), waiting("Predicting", lambda: f"row {model.rows:,}"):
        write_table(arguments.out, model.predict(read_records(arguments.rows, model.table)))
    empty = f" {model.empty:,} of them had no text, and have no prediction." if model.empty else ""
    which = f", from round {model.round:,}" if model.round else ""
    print(f"Wrote {model.rows:,} rows to {arguments.out}{which}.{empty}")


def _export(arguments: argparse.Namespace, given: Given, local: Local) -> None:
    with waiting("Loading PyTorch"):
        from zo_fed.checkpoints.export import export_checkpoint

    run, out = arguments.run_dir, arguments.out_dir
    with on_signal(interrupt):
        forms = {"merge": arguments.merge, "adapter": arguments.adapter}
        round = export_checkpoint(run, out, arguments.round, given, local, **forms)
    print(f"Exported round {round} to {arguments.out_dir}")


_TRAINING = (
    *("dataset", "data_dir", "prompt", "answers", "label_column", "large_model", "method"),
    *("iterations", "lr", "num_clients", "eval_iterations", "output_dir"),
)
_JOINING = (
    "rpc_master_addr",
    "rpc_master_port",
    "credentials",
    "data_dir",
    "large_model",
    "device",
    "output_dir",
)


@dataclass(frozen=True)
class Command:
    help: str
    action: Callable[[argparse.Namespace, Given, Local], None]
    options: Collection[str] | None = None  # None is all
    # Those beside the options, by name, with what `add_argument` takes for each.
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: _CONFIG)
    loads_model: bool = True
    # Of a command that takes all options, those that its --help shows first.
    common: Collection[str] = _TRAINING


def _round(text: str) -> int | Literal["best"]:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'"{text}" is neither a round nor "best"')
    return "best" if text == "best" else int(text)


def _folder(name: str, **more: Any) -> dict[str, dict[str, Any]]:
    return {name: {"type": Path, "metavar": name.upper(), **more}}


def _member(text: str) -> str:
    if not re.fullmatch(r"client-(0|[1-9][0-9]{0,5})|evaluator(-[0-9]{1,6})?", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a name such as client-3 or evaluator')
    return text


def _switch(name: str, help: str) -> dict[str, dict[str, Any]]:
    return {name: {"action": "store_true", "help": help}}


_CONFIG: Mapping[str, Mapping[str, Any]] = {
    "--config": {
        "type": Path,
        "metavar": "FILE",
        "help": "Read options from a YAML file, whose keys are the flags' names.",
    }
}
_ROUND = {
    "--round": {
        "type": _round,
        "metavar": "N|best",
        "help": "The round whose model to use. By default it is the last, or the best if the run "
        "had --patience.",
    }
}
_CHECKPOINT = _folder("run_dir", help="The run's folder.") | _ROUND
_SCORE = (
    "dataset",
    "prompt",
    "answers",
    "label_column",
    "max_length",
    "eval_examples",
    "eval_seed",
)
COMMANDS = {
    "run": Command("Train on this machine, with each role in a process of its own.", _serve),
    "simulate": Command(
        "Train in one process, on one copy of the model. The result is that of `run`.", _simulate
    ),
    "master": Command(
        "Coordinate a run between machines. It needs no model and no data.",
        _serve,
        loads_model=False,
        common=(
            *("dataset", "large_model", "answers", "label_column", "method", "iterations"),
            *(
                "num_clients",
                "secure_aggregation",
                "eval_on",
                "output_dir",
                "credentials",
                "rpc_master_addr",
            ),
        ),
    ),
    "client": Command("Join a master, and train on this machine's data.", _join, common=_JOINING),
    "eval": Command("Join a master, and score its model as it trains.", _join, common=_JOINING),
    "status": Command(
        "Show how far a run has come, and what each participant is doing.",
        _status,
        ("rpc_master_addr", "rpc_master_port", "credentials", "insecure"),
        _folder("run_dir", nargs="?", help="The run's folder. Without it, the master is asked.")
        | _switch("--json", "Print the status as JSON."),
    ),
    "predict": Command(
        "Add a trained model's predictions to a file of new rows.",
        _predict,
        PREDICT_OPTIONS,
        _folder("model", help="A run's folder, or its export.")
        | _folder("rows", help="A file with the columns that the run's prompt names.")
        | {
            "--out": {
                "type": Path,
                "required": True,
                "metavar": "FILE",
                "help": "A new .csv, .tsv, .jsonl, .json, .parquet or .xlsx file to write.",
            }
        }
        | _ROUND,
    ),
    "score": Command(
        "Score a trained model, on the run's validation data or on other data.",
        _score,
        PREDICT_OPTIONS + _SCORE,
        _CHECKPOINT
        | _switch("--test", "Score the test split, in place of the validation split.")
        | _switch("--classes", "Add each class's precision and recall, and the confusion matrix."),
    ),
    "export": Command(
        "Write a trained model as a folder that Transformers or PEFT loads.",
        _export,
        REPLAY_OPTIONS,
        _CHECKPOINT
        | _folder("out_dir", help="A new or empty folder to write.")
        | _switch("--merge", "For a run with LoRA, write whole weights instead of an adapter.")
        | _switch("--adapter", "For a run without LoRA, write its change as a PEFT adapter."),
    ),
    "sweep": Command(
        "Simulate a grid of options and seeds, and report it. The same command resumes it.",
        _sweep,
        arguments=_folder("file", help="A config in which a list gives a run for each value."),
    ),
    "report": Command(
        "Write a page, figures and tables that compare runs.",
        _report,
        (),
        _folder("run_dir", nargs="+", help="A run's folder, or a folder of them.")
        | {
            "--out": {
                "type": Path,
                "default": "report",
                "metavar": "DIR",
                "help": "The folder to write. Default: report.",
            }
        },
    ),
    "provision": Command(
        "Create a federation's authority, and TLS credentials for each of its roles.",
        _provision,
        ("num_clients",),
        _folder("dir", help="A new or empty folder to write.")
        | _switch("--authority-only", "Write no role's key. Each role then uses `zo-fed request`.")
        | dict(_CONFIG),
        loads_model=False,
    ),
    "request": Command(
        "Make a private key on this machine, and a request to have it signed.",
        _request,
        (),
        _folder("dir", help="A new or empty folder, which becomes this role's --credentials."),
    ),
    "sign": Command(
        "Admit a role to the federation, by signing its request.",
        _sign,
        (),
        _folder("keys", help="The folder that `zo-fed provision` wrote.")
        | _folder("request", help="The role's request.csr. The certificate is written beside it.")
        | {
            "name": {
                "type": lambda text: text if text == "master" else _member(text),
                "metavar": "NAME",
                "help": "Its role: master, evaluator, or a client such as client-3.",
            }
        },
    ),
    "revoke": Command(
        "Shut a participant out, at once and from later runs too.",
        _revoke,
        (),
        _folder("keys", help="The master's --credentials folder.")
        | {
            "name": {
                "type": _member,
                "metavar": "NAME",
                "help": "The participant, such as client-1.",
            }
        },
    ),
}
