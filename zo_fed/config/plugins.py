"""The choices that an option offers, and users' plugins, which add to them."""

import dataclasses
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from zo_fed.config.section import Values, flag, suggestion
from zo_fed.errors import InputError

Piece = TypeVar("Piece")

# By the name of the option.
REGISTRIES: dict[str, "Registry[object]"] = {}
# The plugin that is being imported: its digest, and the flags that earlier plugins have claimed.
_loading: tuple[str, dict[str, str]] | None = None


class Registry(dict[str, Piece]):
    """What each of an option's choices stands for."""

    def __init__(
        self, option: str, built_in: Mapping[str, Piece], yielding: Collection[str] = ()
    ) -> None:
        """A plugin may take the names that are `yielding`, as stored runs of plugins have them."""
        super().__init__(built_in)
        self._option, self._built_in = option, frozenset(built_in) - {*yielding}
        self.pins: dict[str, dict[str, str]] = {}
        REGISTRIES[option] = self  # type: ignore[assignment]

    def __missing__(self, name: str) -> Piece:
        raise InputError(
            f"{flag(self._option)}={name!a} is not one of {', '.join(self)}, or of a --plugin"
            + suggestion(name.lower(), self)
        )

    def add(self, name: str, piece: Piece, content: bytes | None = None) -> None:
        """A run pins the piece's `content` if that says all about it, and otherwise its code."""
        typed = f"{flag(self._option)}={name}"
        if name in self._built_in:  # a stored run names what it used
            raise InputError(f'"{name}" is built in; register yours under another name')
        if _loading and _loading[1].setdefault(typed, _loading[0]) != _loading[0]:
            raise InputError(f"--plugin: two plugins register {typed}; rename one")
        pins = {f"code of {typed}": _digest(content or _source(piece).encode())}
        if _loading and content is None:
            pins[f"plugin of {typed}"] = _loading[0]
        self[name], self.pins[name] = piece, pins


def plugin_pins(options: Values) -> dict[str, str]:
    """Digests of the registered pieces that these options choose."""
    chosen = (registry.pins.get(options.get(name, ""), {}) for name, registry in REGISTRIES.items())
    return {name: digest for pins in chosen for name, digest in pins.items()}


def load_plugins(listed: str | None) -> None:
    """Each is a file that ends in .py, or a module's name. A master can name none."""
    global _loading
    claimed: dict[str, str] = {}
    for name in filter(None, map(str.strip, (listed or "").split(","))):
        is_file = name.endswith(".py")
        path = Path(name).expanduser().resolve() if is_file else _module_path(name)
        if not path.is_file():
            raise InputError(f"--plugin: {path} is not a file")
        _loading = _digest(path.read_bytes().replace(b"\r\n", b"\n")), claimed
        try:
            _run_file(path) if is_file else importlib.import_module(name)
        finally:
            _loading = None


def _module_path(name: str) -> Path:
    try:
        found = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        found = None
    if found is None or found.origin is None:
        raise InputError(f"--plugin: no module is named {name}; a file's name ends in .py")
    return Path(found.origin)


def _run_file(path: Path) -> None:
    """Anew for each call, as it may have been edited, or another have taken its choices."""
    name = f"zo_fed_plugin_{path.stem}_{_digest(bytes(path))[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cache misses an edit that keeps the size and the second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


def _source(piece: object) -> str:
    if dataclasses.is_dataclass(piece) and not isinstance(piece, type):
        fields = ((f.default, getattr(piece, f.name)) for f in dataclasses.fields(piece))
        return repr([_source(value) for default, value in fields if value is not default])
    if isinstance(piece, str | float | dict | list | tuple):
        return repr(piece)
    try:
        own = (inspect.getmodule(piece) or sys).__name__.startswith("zo_fed.")
        return "" if own else inspect.getsource(piece)  # type: ignore[arg-type]
    except (OSError, TypeError):  # an object, or code that was typed at a prompt
        return ""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
