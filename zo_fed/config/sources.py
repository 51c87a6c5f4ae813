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


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] = FIELDS) -> None:
    for kind in (Spec, Local):
        group = parser.add_argument_group(kind.__doc__)
        for name, field in kind.model_fields.items():
            if name not in names:
                continue
            spellings = [flag(name), f"--{name}"] if name.startswith("rpc_") else [flag(name)]
            value: dict[str, Any] = {"metavar": _metavar(name, field)}
            if field.annotation is bool:
                value = {"action": argparse.BooleanOptionalAction}
            group.add_argument(
                *spellings, dest=name, default=argparse.SUPPRESS, help=describe(field), **value
            )


def describe(field: FieldInfo) -> str:
    shown = field.default is not None and field.annotation is not bool
    return f"{field.description} Default: {field.default}." if shown else str(field.description)


def _metavar(name: str, field: FieldInfo) -> str:
    if name in CHOICES:
        return "|".join(CHOICES[name])
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            return "|".join(get_args(kind))
    return (
        "N"
        if int in (field.annotation, *get_args(field.annotation))
        else name.split("_")[-1].upper()
    )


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
    found = {name: (value, f"{file}: {name}") for name, value in read_file(file).items()}
    for name in names:
        if text := os.environ.get(variable := f"ZO_FED_{name.upper()}"):
            found[name] = (text, variable)
        if name in flags:
            found[name] = (flags[name], flag(name))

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
        raise InputError(f"{source}={value} is not valid: {reason}") from None
    load_plugins(local.plugin)
    check_given(spec)
    return spec, local


def read_file(file: Path | None) -> dict[str, Any]:
    """A YAML file's options. Keys are the flags' names, with hyphens or underscores."""
    if file is None:
        return {}
    try:
        with file.open("rb") as stream:
            content = yaml.safe_load(stream) or {}
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold lines of `option: value`")
    options = {}
    for key, value in content.items():
        name = str(key).lower().lstrip("-").replace("-", "_")
        if name not in FIELDS:
            known = [flag(name)[2:] for name in FIELDS]
            raise InputError(f"{file}: unknown option {key}{suggestion(str(key), known)}")
        if isinstance(value, list | dict):
            raise InputError(f"{file}: {key} takes a single value")
        options[name] = value
    return options


def as_yaml(options: dict[str, Any]) -> str:
    return yaml.safe_dump({flag(name)[2:]: v for name, v in options.items()}, sort_keys=False)
