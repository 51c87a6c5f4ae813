"""The rows at the foot of a terminal that change in place, below everything that is printed."""

import sys
import threading

from rich.console import Console, Group, RenderableType
from rich.live import Live

_rows: dict[str, RenderableType] = {}
_lock = threading.RLock()
_live: Live | None = None


def available() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


def show(name: str, row: RenderableType | None) -> None:
    """Set a row, or with None take it away."""
    global _live
    with _lock:
        if row is None:
            _rows.pop(name, None)
        else:
            _rows[name] = row
        if _rows and _live is None:
            _live = Live(
                console=Console(stderr=True),
                get_renderable=lambda: Group(*list(_rows.values())),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            _live.start()
            _live.console.show_cursor()  # a process that is killed could not bring it back
        elif _live and not _rows:
            _live.stop()
            _live = None
