"""Ctrl-C and SIGTERM end any role at once. No role holds anything that the ledger does not."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def on_signal(action: Callable[[], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def interrupt() -> NoReturn:
    """For work that keeps the event loop from running, and so cannot wait to be cancelled."""
    raise KeyboardInterrupt


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Run an event loop in which a signal cancels `main` and lets it clean up."""

    async def guarded() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await main

    try:
        asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
