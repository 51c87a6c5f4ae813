"""`zo-fed export` and `load_model`: a round's model, for use outside."""

import glob
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from zo_fed.checkpoints.replay import Round, check_unchanged, replay
from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.engine.quantized import FORMATS
from zo_fed.errors import InputError, RunError, first_line
from zo_fed.participant.replica import Replica
from zo_fed.report.waits import waiting

# In an export: the options by which `zo-fed predict` asks the model as its run did.
TASK_FILE = "zo_fed_task.json"
TASK_OPTIONS = (
    *("dataset", "prompt", "answers", "labels", "answer_scoring", "model_kind"),
    *("max_length", "max_new_tokens", "template_date", "demonstrations", "prefix_tokens"),
)


def finished_replica(run: Path, round: Round, given: Given, local: Local, *, runs: bool) -> Replica:
    """For its model to be taken away, whatever precision the run computed in."""
    check_unchanged(run, given, changeable=("model_dtype",))
    if (dtype := given.values.get("model_dtype", "float32")) in FORMATS:
        raise InputError(f"--model-dtype={dtype} is for training; an export is in floating point")
    changes = {**given.values, "model_dtype": "float32", "objective": "loss"}
    replica = replay(run, round, changes, local, runs=runs)
    largest = torch.finfo(getattr(torch, dtype)).max
    for name, weight in replica.weights.exact.items():
        if weight.numel() and not max(map(abs, torch.aminmax(weight))) <= largest:
            raise RunError(f"{name} of round {replica.round} is not finite in {dtype}")
    return replica


def export_checkpoint(
    run: Path,
    out: Path,
    round: Round,
    given: Given,
    local: Local,
    *,
    merge: bool = False,
    adapter: bool = False,
) -> int:
    """Write a folder that `from_pretrained` loads, whole or not at all. Returns the round."""
    if merge and adapter:
        raise InputError("--merge and --adapter do not go together: each is a form of the export")
    with _staging(out.resolve()) as folder:
        replica = finished_replica(run, round, given, local, runs=False)
        dtype = getattr(torch, given.values.get("model_dtype", "float32"))
        if adapter:
            with waiting("Factoring the change"):
                replica.learner.become_adapter()
        try:
            with waiting(f"Writing {out}"):
                replica.learner.save(folder, dtype, merge)
                if replica.learner.tokenizer:
                    task = replica.spec.model_dump(include={*TASK_OPTIONS})
                    (folder / TASK_FILE).write_text(json.dumps(task, indent=2) + "\n")
        except InputError:
            raise
        except Exception as error:  # on a full disk, each library raises a type of its own
            raise RunError(f"cannot write {out}: {first_line(error)}") from None
    return replica.round


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A hidden folder to write in, whose files then become those of `out`."""
    # An empty folder that exists may be a mount point, which can be filled but not replaced.
    parent, prefix = out if out.is_dir() else out.parent, f".{out.name}.partial-"
    abandoned = set(parent.glob(f"{glob.escape(prefix)}*"))  # by an export that was killed
    if out.is_file() or (out.is_dir() and set(out.iterdir()) - abandoned):
        raise InputError(f"{out} already exists; export to a new or empty folder")
    parent.mkdir(parents=True, exist_ok=True)
    for folder in abandoned:
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as hidden:
        (folder := Path(hidden, "export")).mkdir()
        yield folder
        files = sorted(folder.iterdir())
        for file in files:  # as the umask has it; safetensors writes for the owner alone
            file.chmod(folder.stat().st_mode & (0o777 if file.is_dir() else 0o666))
        if parent != out:
            folder.rename(out)
            return
        try:
            for file in files:
                file.rename(out / file.name)
        except BaseException:
            for file in (file for file in files if not file.exists()):
                (out / file.name).rename(file)
            raise
