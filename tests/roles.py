"""Roles as real processes over real gRPC, each with a fault at a chosen step if asked."""

import os
import resource
import signal
import time
from dataclasses import dataclass
from functools import partial

from benchmarks import roles
from benchmarks.roles import FORKS, Role
from zo_fed.participant.worker import Worker
from zo_fed.protocol import Instruction
from zo_fed.store.folder import RunFolder

__all__ = [
    "FIRED",
    "FORKS",
    "Fault",
    "Role",
    "Roles",
    "fill_disk",
    "freeze",
    "kill",
    "kill_within_commit",
    "kill_within_line",
    "sleep",
]

FIRED = "The fault fired."


@dataclass(frozen=True)
class Fault:
    """`action` is called once: by a participant before its first measurement or score from `round`
    on, with its worker; or by the master before it stores that round, with its folder."""

    round: int
    action: object


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(_):
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep(seconds, _):
    time.sleep(seconds)


def fill_disk(folder):
    """The ledger cannot grow any more."""
    size = folder.ledger.path.stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def kill_within_commit(folder):
    """The kernel kills the process between two of the page writes of a transaction."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    fill_disk(folder)


def kill_within_line(folder):
    def half(line):
        with (folder.path / "metrics.jsonl").open("a") as file:
            file.write('{"event": "round", "rou')
        kill(folder)

    folder.views.add = half


class Roles(roles.Roles):
    def start(self, command, *arguments, fault=None, prepare=None):
        return super().start(command, *arguments, prepare=partial(_inject, fault, prepare))


def _inject(fault, prepare):
    answer, add_round = Worker.answer, RunFolder.add_round

    def fire(round, subject):
        nonlocal fault
        if fault and round >= fault.round:
            action, fault = fault.action, None
            print(FIRED, flush=True)
            action(subject)

    def answering(worker, instruction):
        if instruction.kind == Instruction.MEASURE:
            fire(instruction.base_round + 1, worker)
        elif instruction.kind == Instruction.SCORE:
            fire(instruction.base_round, worker)
        return answer(worker, instruction)

    def adding(folder, entry, *more):
        fire(entry.round, folder)
        add_round(folder, entry, *more)

    Worker.answer, RunFolder.add_round = answering, adding
    if prepare:
        prepare()
