"""Run the command line as a user would, and read what it measured."""

import json
import platform
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from zo_fed.config.section import flag


@dataclass(frozen=True)
class Run:
    rounds: list[dict]
    scores: list[dict]
    seconds_to_first_round: float = 0
    # Peak resident megabytes of the command's own process, and of its largest child.
    own_memory: float = 0
    child_memory: float = 0

    @property
    def seconds_a_round(self) -> float:
        return self.rounds[-1]["train_seconds"] / len(self.rounds)


def read_lines(folder: Path) -> tuple[list[dict], list[dict]]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rounds, scores = ([line for line in lines if line["event"] == e] for e in ("round", "eval"))
    return rounds, scores


def command_line(command: str, folder: Path, **options) -> list[str]:
    flags = [
        flag(k) if v is True else f"{flag(k)}={v}" for k, v in options.items() if v is not None
    ]
    return [sys.executable, "-m", "zo_fed", command, f"--output-dir={folder}", *flags]


def train(command: str, folder: Path, **options) -> Run:
    words = command_line(command, folder, **options)
    start, first_round, peaks = time.perf_counter(), None, {}
    process = psutil.Popen(words, stdout=subprocess.DEVNULL)
    metrics, family = folder / "metrics.jsonl", [process]
    while process.poll() is None:
        time.sleep(0.25)
        with suppress(OSError, psutil.Error):
            if first_round is None:
                family = [process, *process.children()]
                if '"event": "round"' in metrics.read_text():
                    first_round = time.perf_counter() - start
            peaks |= {member.pid: peak_megabytes(member.pid) for member in family}
    if process.returncode:
        raise SystemExit(f"zo-fed {' '.join(words[3:])} failed")
    own = peaks.pop(process.pid, 0)
    return Run(*read_lines(folder), first_round or 0, own, max(peaks.values(), default=0))


def peak_megabytes(pid: int | str = "self") -> float:
    """Linux's high-water mark of resident memory."""
    _, found, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    if not found:
        raise ProcessLookupError(pid)
    return int(rest.split()[0]) * 1024 / 1e6


def machine(device: str) -> str:
    if device == "cpu":
        name = f"{platform.machine()}, {torch.get_num_threads()} cores"
        name += f", {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = torch.cuda.get_device_name(device)
    libraries = ", ".join(f"{each} {version(each)}" for each in ("torch", "transformers", "grpcio"))
    return f"{name}; Python {platform.python_version()}, {libraries}"


def print_row(*cells) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
