"""The `zo-fed` command. Heavy imports wait until the options are known to be good."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

from zo_fed import __version__
from zo_fed.config.names import flag, suggestion
from zo_fed.config.options import Local, Spec
from zo_fed.config.sources import FIELDS, add_flags, read_options
from zo_fed.errors import InputError, RunError
from zo_fed.launch.signals import interrupt, on_signal, run_until_signalled
from zo_fed.report.logs import log_to_screen


def _serve(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.launch.master import serve

    run_until_signalled(serve(spec, local, arguments.typed, launching=arguments.command == "run"))


def _join(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    def leave() -> None:
        os.write(2, f"Stopped. To join again: {shlex.join(arguments.typed)}\n".encode())
        os._exit(1)  # without waiting for the passes under way

    with on_signal(leave):
        from zo_fed.launch.participant import join

        join(spec, local, evaluator=arguments.command == "eval")


def _simulate(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.launch.simulation import simulate

    with on_signal(interrupt):
        simulate(spec, local, arguments.typed)


def _status(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.launch.status import run_status
    from zo_fed.report.status import describe

    status = run_status(arguments.run_dir, local)
    print(json.dumps(status) if arguments.json else describe(status))


def _provision(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.rpc.provision import EVALUATOR, MASTER, provision

    folder, clients = arguments.dir, [f"client-{place}" for place in range(spec.num_clients)]
    provision(folder, [MASTER, EVALUATOR, *clients])
    listed = " to ".join(sorted({clients[0], clients[-1]}))
    print(f"Wrote {folder}/{MASTER}, {EVALUATOR} and {listed}.")
    print("Give each role its own folder and no other, and name that with --credentials.")


def _score(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.federation.checkpoints import score_checkpoint

    print(json.dumps(score_checkpoint(arguments.run_dir, arguments.round, spec, local)))


def _export(arguments: argparse.Namespace, spec: Spec, local: Local) -> None:
    from zo_fed.federation.checkpoints import export_checkpoint

    run, out = arguments.run_dir, arguments.out_dir
    round = export_checkpoint(run, out, arguments.round, spec, local, merge=arguments.merge)
    print(f"Exported round {round} to {arguments.out_dir}")


@dataclass(frozen=True)
class Command:
    help: str
    action: Callable[[argparse.Namespace, Spec, Local], None]
    options: Collection[str] = tuple(FIELDS)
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
_REPLAY = ("large_model", "model_dtype", "device", "threads", "plugin")
_SCORE = (
    "dataset",
    "data_dir",
    "prompt",
    "answers",
    "label_column",
    "max_length",
    "max_new_tokens",
    "eval_examples",
    "test_batch_size",
    "memory_budget",
    "offload",
)
COMMANDS = {
    "run": Command("Master, clients and evaluator as local processes over gRPC.", _serve),
    "master": Command("Sample clients, aggregate and keep the ledger.", _serve, loads_model=False),
    "client": Command("Measure slopes on this machine's data.", _join),
    "eval": Command("Score checkpoints as the run reaches them.", _join),
    "simulate": Command("The same run in one process, on one copy of the model.", _simulate),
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
        "Score a checkpoint. Options default to the run's.", _score, _REPLAY + _SCORE, _CHECKPOINT
    ),
    "export": Command(
        "Write a checkpoint as a folder that from_pretrained loads.",
        _export,
        _REPLAY,
        _CHECKPOINT
        | _folder("out_dir")
        | {
            "--merge": {"action": "store_true", "help": "With LoRA: whole weights, not an adapter."}
        },
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    try:
        arguments = _parse(argv)
        command = COMMANDS[arguments.command]
        spec, local = read_options(
            vars(arguments), getattr(arguments, "config", None), command.options
        )
        if command.loads_model:
            _check_paths(spec, local)
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions too
        log_to_screen()
        command.action(arguments, spec, local)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(1)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="zo-fed", description="Zeroth-order federated fine-tuning.")
    parser.add_argument("--version", action="version", version=f"zo-fed {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        for argument, settings in command.arguments.items():
            sub.add_argument(argument, **settings)
        if "--config" in command.arguments:
            sub.set_defaults(config=os.environ.get("ZO_FED_CONFIG") or None)
            sub.epilog = "A flag beats ZO_FED_<OPTION> in the environment, which beats the file."
        add_flags(sub, command.options)

    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        command = COMMANDS[arguments.command]
        known = [*map(flag, command.options), *command.arguments]
        raise InputError(
            f"`zo-fed {arguments.command}` has no option {word}{suggestion(word, known)}"
        )
    arguments.typed = ["zo-fed", *(sys.argv[1:] if argv is None else argv)]
    return arguments


def _check_paths(spec: Spec, local: Local) -> None:
    """Catch a mistyped path before anything is started or created."""
    model = spec.large_model
    if (model.startswith((".", "/", "~")) or model.count("/") > 1) and not Path(model).is_dir():
        raise InputError(f"--large-model: {model} is not a folder")
    if local.data_dir and not local.data_dir.is_dir():
        raise InputError(f"--data-dir: {local.data_dir} is not a folder")
