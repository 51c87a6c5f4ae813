"""Users' own modules, which register further choices for options when they are imported."""

import importlib
import importlib.util
import sys
from pathlib import Path

from zo_fed.errors import InputError


def load_plugins(listed: str | None) -> None:
    """Each is a file that ends in .py, or a module's name. A master can name none."""
    for name in filter(None, map(str.strip, (listed or "").split(","))):
        if name.endswith(".py"):
            _load_file(Path(name).expanduser().resolve())
            continue
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name is None or not name.startswith(error.name):
                raise  # the plugin's own fault, for which a traceback helps
            raise InputError(
                f"--plugin: no module is named {name}; a file's name ends in .py"
            ) from None


def _load_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"--plugin: {path} is not a file")
    if (name := f"zo_fed_plugin_{path.stem}") not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
