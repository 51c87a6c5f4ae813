import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    """`make deploy-check` asks for the slow ones by name, and so a missing tool fails them."""
    for tool in (tool for mark in item.iter_markers("needs") for tool in mark.args):
        if not shutil.which(tool):
            missing = pytest.fail if item.get_closest_marker("deploy") else pytest.skip
            missing(f"{tool} is not installed")


@pytest.fixture(autouse=True)
def _this_environments_commands(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def spawn(tmp_path):
    """Start a command with its output in a file, and end it and its children afterwards."""
    started = []

    def spawn(*command, **options):
        log = tmp_path / f"{len(started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options
            )
        process.output = log.read_text
        started.append(process)
        return process

    yield spawn
    for process in reversed(started):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
