"""A participant that `zo-fed run` started.

Its orders come as lines of JSON on standard input. The first child is asked which replicas fit, and
answers `DEVICES list`. Each is then told its options and its ids. Its waits, warnings and error go
to standard output, as `LEVEL text`. When standard input closes, the launcher is gone.
"""

import json
import logging
import os
import sys
import threading
from queue import SimpleQueue
from typing import Any

from zo_fed.config.local import Local
from zo_fed.config.plugins import load_plugins
from zo_fed.config.spec import Given, Spec
from zo_fed.errors import RunError, explaining_os_errors, first_line
from zo_fed.launch.memory import tune_allocators
from zo_fed.launch.participant import join
from zo_fed.report.logs import PROGRESS, logging_to


def main() -> None:
    orders: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read, args=[orders], daemon=True).start()
    tune_allocators()
    to_launcher = logging.StreamHandler(sys.stdout)
    to_launcher.setLevel(PROGRESS)
    to_launcher.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    with logging_to(to_launcher):
        try:
            with explaining_os_errors():
                _obey(orders)
        except RunError as error:
            logging.getLogger(__name__).error("%s", error)
            sys.exit(error.exit_status)
        except Exception as error:  # its traceback goes to the log
            crash = f"{type(error).__name__}: {first_line(error)}"
            logging.getLogger(__name__).error("a participant crashed with %s", crash)
            raise


def _obey(orders: SimpleQueue[dict[str, Any]]) -> None:
    order = orders.get()
    load_plugins((local := Local.model_validate_json(order["local"])).plugin)
    if "spec" in order:
        from zo_fed.participant.footprint import replica_devices

        devices = replica_devices(Spec.of(order["spec"]), local, order["wanted"])
        print("DEVICES", json.dumps(devices), flush=True)
        local = Local.model_validate_json((order := orders.get())["local"])
    join(Given(), local, evaluator=order["scores"], ids=range(*order["ids"]))


def _read(orders: SimpleQueue[dict[str, Any]]) -> None:
    # Unbuffered, as Python cannot shut down while a thread holds the lock of `sys.stdin`.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            orders.put(json.loads(line))
    os._exit(1)
