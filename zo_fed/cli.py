"""The `zo-fed` command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from zo_fed import __version__
from zo_fed.commands import COMMANDS
from zo_fed.config.flags import add_flags, all_fields
from zo_fed.config.section import flag, suggestion
from zo_fed.config.sources import check_paths, load_plugins_of, read_options
from zo_fed.engine.options import started_in_process_group
from zo_fed.errors import InputError, RunError, explaining_os_errors
from zo_fed.launch.memory import tune_allocators
from zo_fed.report.logs import log_to_screen


def main(argv: Sequence[str] | None = None) -> None:
    try:
        with explaining_os_errors():
            _run(_parse(sys.argv[1:] if argv is None else argv))
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(1)


def _run(arguments: argparse.Namespace) -> None:
    command = COMMANDS[arguments.command]
    given, local = read_options(
        arguments.flags, getattr(arguments, "config", None), command.options
    )
    if started_in_process_group() and (arguments.command != "client" or local.device_map):
        raise InputError("only `zo-fed client`, without --device-map, runs as several processes")
    if command.loads_model:
        check_paths(given, local)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions too
    tune_allocators()
    log_to_screen()
    command.action(arguments, given, local)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    words = list(argv)
    named = words and (not words[0].startswith("-") or words[0] == "--version")
    if not named and (role := os.environ.get("ZO_FED_ROLE")):
        words.insert(0, {"evaluator": "eval"}.get(role, role))
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        hint = suggestion(words[0].lower(), COMMANDS) or " (see zo-fed --help)"
        raise InputError(f"there is no command {words[0]}{hint}")
    if words and words[0] in COMMANDS:
        _load_plugins(words)
    arguments, unknown = _parser(words[0] if words else "").parse_known_args(words)
    command, fields = COMMANDS[arguments.command], all_fields()
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggestion(word, [*map(flag, command.options or fields), *command.arguments])
        raise InputError(f"`zo-fed {arguments.command}` has no option {word}{hint}")
    own = {name.removeprefix("--") for name in command.arguments}
    arguments.flags = {
        name: v for name, v in vars(arguments).items() if name in fields.keys() - own
    }
    arguments.typed = ["zo-fed", *words]
    return arguments


def _load_plugins(words: Sequence[str]) -> None:
    """Before the flags are parsed, as a plugin's options are among them."""
    command, early = COMMANDS[words[0]], _Parser(add_help=False, allow_abbrev=False)
    if command.options is None or "plugin" in command.options:
        early.add_argument("--plugin", default=argparse.SUPPRESS)
        early.add_argument("--config", type=Path, default=_default_config(words[0]))
        found = early.parse_known_args(words[1:])[0]
        grid = "file" in command.arguments and words[1:] and Path(words[1]).is_file()
        load_plugins_of(vars(found), Path(words[1]) if grid else found.config)


def _default_config(name: str) -> str | None:
    takes_one = "--config" in COMMANDS[name].arguments
    return (os.environ.get("ZO_FED_CONFIG") or None) if takes_one else None


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="zo-fed",
        description="Zeroth-order federated fine-tuning.",
        epilog="`zo-fed COMMAND --help` lists a command's options. If you give no command, "
        "the variable ZO_FED_ROLE names it.",
    )
    parser.add_argument("--version", action="version", version=f"zo-fed {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        if command.options is None:  # argparse would list over a hundred flags here
            positional = (own.upper() for own in command.arguments if not own.startswith("-"))
            sub.usage = " ".join(["%(prog)s", *positional, "[options]"])
        for argument, settings in command.arguments.items():
            sub.add_argument(argument, **settings)
        if "--config" in command.arguments:
            sub.set_defaults(config=_default_config(name))
            sub.epilog = (
                "Each option is also a variable, such as ZO_FED_NUM_PERT. A flag overrides "
                "a variable, and a variable overrides the --config file."
            )
        if name == chosen:
            add_flags(sub, command.options, command.common)
    return parser
