"""Start a run from a finished one, which --large-model names.

Its result is exported into the new run's folder, which then needs the old one no more.
"""

import os
import subprocess
from pathlib import Path

from zo_fed.errors import InputError
from zo_fed.launch.processes import python_running
from zo_fed.report.waits import waiting
from zo_fed.store.folder import SUMMARY, RunFolder
from zo_fed.store.ledger import FILE_NAME, Ledger


def export_base(folder: RunFolder) -> None:
    if not ((old := Path(folder.spec.large_model)) / FILE_NAME).is_file():
        return
    if not (old / SUMMARY).is_file() or old == folder.path:
        raise InputError(
            f"--large-model: {old} is this run's own folder, or has not finished. To start from "
            "one of its rounds, export that round with `zo-fed export --round`"
        )
    with Ledger(old) as ledger:
        base = folder.path / f"base-{ledger.run:08x}-{ledger.rounds}"
    if not base.exists():
        # In a process of its own, as a master holds no model.
        command = [*python_running("zo_fed.cli"), "export", str(old), str(base), "--merge"]
        command += [f"--device={folder.local.device}"]
        command += [f"--plugin={folder.local.plugin}"] if folder.local.plugin else []
        own = {name: value for name, value in os.environ.items() if not name.startswith("ZO_FED_")}
        with waiting(f"Exporting {old}"):
            done = subprocess.run(command, capture_output=True, text=True, env=own)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            raise InputError(f"--large-model: cannot export the run {old}: {reason}")
    folder.change(large_model=str(base))
