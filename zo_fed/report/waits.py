"""Say what a long wait is for, and how far it has come. One that ends soon says nothing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from zo_fed.report.logs import PROGRESS

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_SILENT_SECONDS = 1.5


@contextmanager
def waiting(what: str, how_far: Callable[[], str] = str) -> Iterator[None]:
    """`how_far` is called from another thread."""
    start, over = time.monotonic(), threading.Event()

    def keep_saying() -> None:
        if over.wait(_SILENT_SECONDS):
            return
        while not over.is_set():
            facts = filter(None, [how_far(), f"{time.monotonic() - start:.0f} s"])
            log.log(PROGRESS, "%s: %s", what, ", ".join(facts))
            over.wait(0.5)
        log.log(PROGRESS, "")

    speaker = threading.Thread(target=keep_saying, daemon=True)
    speaker.start()
    try:
        yield
    finally:
        over.set()
        speaker.join()


@contextmanager
def counting(what: str, items: Sequence[Item], unit: str) -> Iterator[Iterator[Item]]:
    """A wait that goes through some items."""
    begun = 0

    def each() -> Iterator[Item]:
        nonlocal begun
        for item in items:
            begun += 1
            yield item

    with waiting(what, lambda: f"{unit} {begun:,} of {len(items):,}"):
        yield each()


def downloading() -> str:
    """How much has come of the files that any process is now fetching from the Hub."""
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        found = [path.stat() for path in Path(HF_HUB_CACHE).glob("*/blobs/*.incomplete")]
    except OSError:  # one has just arrived
        return ""
    size = sum(each.st_size for each in found if each.st_mtime > time.time() - 60)
    return f"{size / 1e6:,.0f} MB downloaded" if size else ""
