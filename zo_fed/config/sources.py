"""Read options. A flag beats `ZO_FED_<OPTION>` in the environment, which beats the YAML file."""

import argparse
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from zo_fed.config.names import CHOICES, flag, suggestion
from zo_fed.config.options import Local, Spec
from zo_fed.config.plugins import load_plugins
from zo_fed.config.rules import check_given
from zo_fed.errors import InputError

FIELDS = Spec.model_fields | Local.model_fields
# By option: its value as written, and where.
Found = dict[str, tuple[Any, str]]


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] = FIELDS) -> None:
    for kind in (Spec, Local):
        group = parser.add_argument_group(kind.__doc__)
        for name, field in kind.model_fields.items():
            if name not in names:
                continue
            spellings = [flag(name), f"--{name}"] if name.startswith("rpc_") else [flag(name)]
            value: dict[str, Any] = {"metavar": metavar(name)}
            if field.annotation is bool:
                value = {"action": argparse.BooleanOptionalAction}
            group.add_argument(
                *spellings, dest=name, default=argparse.SUPPRESS, help=describe(field), **value
            )


def describe(field: FieldInfo) -> str:
    shown = field.default is not None and field.annotation is not bool
    return f"{field.description} Default: {field.default}." if shown else str(field.description)


def choices_of(name: str) -> list[str]:
    annotation = FIELDS[name].annotation
    literals = (k for k in (annotation, *get_args(annotation)) if get_origin(k) is Literal)
    return CHOICES.get(name) or list(get_args(next(literals, None)))


def metavar(name: str) -> str:
    annotation = FIELDS[name].annotation
    whole = int in (annotation, *get_args(annotation))
    return "|".join(choices_of(name)) or ("N" if whole else name.split("_")[-1].upper())


def read_options(
    flags: dict[str, Any],
    file: Path | None = None,
    names: Collection[str] = FIELDS,
    *,
    strict: bool = False,
) -> tuple[Spec, Local]:
    """The options among `names` that the flags, the environment or the file set.

    Other keys of `flags` are ignored, unless `strict`.
    """
    if strict and (unknown := next((name for name in flags if name not in names), None)):
        raise InputError(f"there is no option {unknown}{suggestion(unknown, names)}")
    written = from_file(read_file(file), file) if file else {}
    return validated(written | over_the_file(flags, names))


def from_file(options: dict[str, Any], file: Path) -> Found:
    return {name: (value, f"{file}: {flag(name)[2:]}") for name, value in options.items()}


def over_the_file(flags: dict[str, Any], names: Collection[str] = FIELDS) -> Found:
    found: Found = {}
    for name in names:
        if text := os.environ.get(variable := f"ZO_FED_{name.upper()}"):
            found[name] = (text, variable)
        if name in flags:
            found[name] = (flags[name], flag(name))
    return found


def validated(found: Found) -> tuple[Spec, Local]:
    def among(fields: Iterable[str]) -> dict[str, Any]:
        return {name: found[name][0] for name in fields if name in found}

    try:
        spec, local = Spec(**among(Spec.model_fields)), Local(**among(Local.model_fields))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        value, source = found[name]
        reason = problem["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        if problem["type"] == "string_pattern_mismatch":
            reason = f"expected: {FIELDS[name].description}"
        hint = suggestion(str(value).lower(), choices_of(name))
        raise InputError(f"{source}={value} is not valid: {reason}{hint}") from None
    load_plugins(local.plugin)
    check_given(spec)
    return spec, local


def read_file(file: Path) -> dict[str, Any]:
    return as_options(read_yaml(file), file)


class NoRepeatedKeys(yaml.SafeLoader):
    """PyYAML would take the last of two equal keys, and so run another experiment in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> dict[Any, Any]:
    try:
        with file.open("rb") as stream:
            content = yaml.load(stream, NoRepeatedKeys) or {}
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold lines of `option: value`")
    return content


def as_options(content: dict[Any, Any], file: Path, *, lists: bool = False) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    options = {}
    for key, value in content.items():
        name = str(key).lower().lstrip("-").replace("-", "_")
        if name not in FIELDS:
            known = [flag(name)[2:] for name in FIELDS]
            raise InputError(f"{file}: unknown option {key}{suggestion(str(key), known)}")
        if name in options:
            raise InputError(f"{file}: {key} is given twice")
        values = value if lists and isinstance(value, list) else [value]
        if not values or any(isinstance(each, list | dict) for each in values):
            other = ", or a list of some" if lists else "; `zo-fed sweep` takes lists"
            raise InputError(f"{file}: {key} takes a single value{other}")
        options[name] = value
    return options


def as_yaml(options: dict[str, Any]) -> str:
    return yaml.safe_dump({flag(name)[2:]: v for name, v in options.items()}, sort_keys=False)


def check_paths(spec: Spec, local: Local) -> None:
    """Catch a mistyped path before anything is started or created."""
    model = spec.large_model
    if (model.startswith((".", "/", "~")) or model.count("/") > 1) and not Path(model).is_dir():
        raise InputError(f"--large-model: {model} is not a folder")
    if local.data_dir and not local.data_dir.is_dir():
        raise InputError(f"--data-dir: {local.data_dir} is not a folder")


def started_as_team() -> bool:
    """Whether `torchrun` or `accelerate launch` started this process as one of several."""
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
