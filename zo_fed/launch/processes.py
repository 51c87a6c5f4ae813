"""Clients and the evaluator as child processes, which never outlive their launcher."""

import asyncio
import json
import logging
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from zo_fed.config.local import Local
from zo_fed.errors import InputError, RunError
from zo_fed.master.master import Master
from zo_fed.master.race import race
from zo_fed.report.logs import PROGRESS

log = logging.getLogger(__name__)


async def supervise(master: Master, local: Local) -> None:
    """Keep them running until cancelled, or raise the error of one that fails for good."""
    await _Replicas(master, local).run()


class _Replicas:
    """The first process says how many fit. If they are too few, each serves several ids."""

    def __init__(self, master: Master, local: Local) -> None:
        self._master, self._local, self._spec = master, local, master.folder.spec
        self._logs = master.folder.path / "logs"
        # Of a finished run, one client shows that the model and the data are still the run's.
        self._clients = self._spec.num_clients if master.needs_clients else 1
        self._wanted = self._clients + self._spec.has_evaluator
        self._devices: list[str] = []
        self._counted = asyncio.Event()
        self._warnings: set[str] = set()

    async def run(self) -> None:
        await race(self._keep_running(0), self._run_others())

    async def _run_others(self) -> None:
        await self._counted.wait()
        await race(_never(), *map(self._keep_running, range(1, len(self._devices))))

    async def _keep_running(self, number: int) -> None:
        restarts, most = 0, self._local.max_restarts
        while error := await self._run_once(number):
            if isinstance(error, InputError) or restarts == most:
                raise error
            restarts += 1
            log.warning("Restart %d of %d for %s: %s", restarts, most, self._name(number), error)
        await _never()

    async def _run_once(self, number: int) -> RunError | None:
        child, error = await _start(self._logs), None
        assert child.stdout is not None
        if self._devices:
            self._assign(child, number)
        else:
            _tell(child, self._local, spec=self._spec.values(), wanted=self._wanted)
        is_evaluator = self._ids(number)[0] == self._spec.num_clients
        speaker = {"speaker": "evaluator" if is_evaluator else "clients"}
        try:
            async for line in child.stdout:
                kind, _, text = line.decode(errors="replace").rstrip().partition(" ")
                if kind == "ERROR":
                    error = text
                elif kind == "DEVICES" and not self._devices:
                    self._count(json.loads(text))
                    self._assign(child, number)
                elif kind == "PROGRESS":
                    log.log(
                        PROGRESS, "%s", text and f"{text} ({self._name(number)})", extra=speaker
                    )
                elif kind == "WARNING" and text not in self._warnings:
                    self._warnings.add(text)
                    log.warning("%s", text)
            status = await child.wait()
        finally:
            log.log(PROGRESS, "", extra=speaker)
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
        if not status:
            return None
        failure = InputError if status == InputError.exit_status else RunError
        ending = f"was killed by signal {-status}" if status < 0 else "crashed"
        hint = "; if memory ran out, lower --max-memory" if status == -9 else ""
        return failure(error or f"{self._name(number)} {ending}; see {self._logs}{hint}")

    def _count(self, devices: list[str]) -> None:
        self._devices, count = devices, len(devices)
        self._master.lockstep = count == 1
        self._master.inbox.admission.allows_several = count < self._wanted
        processes = f"{count} processes" if count > 1 else "1 process"
        shared = f" for {self._wanted:,} participants" if count < self._wanted else ""
        log.info("Starting %s%s, to load the model and the data", processes, shared)
        self._counted.set()

    def _assign(self, child: Process, number: int) -> None:
        ids, evaluator = self._ids(number), self._spec.num_clients
        own = {
            "client_id": None if ids[0] == evaluator else ids[0],
            "device": self._devices[number],
        }
        span = ids.start, ids.stop, ids.step
        _tell(child, self._local.model_copy(update=own), scores=evaluator in ids, ids=span)

    def _ids(self, number: int) -> range:
        """The step is the number of processes that measure. The evaluator's comes last."""
        count, evaluator = len(self._devices) or self._wanted, self._spec.num_clients
        if self._spec.has_evaluator and count == 1:
            return range(evaluator + 1)
        count -= self._spec.has_evaluator
        if number == count:
            return range(evaluator, evaluator + 1, count)
        return range(number, self._clients, count)

    def _name(self, number: int) -> str:
        return self._master.roster.name(self._ids(number))


async def _never() -> None:
    await asyncio.Future()  # the master says when the run is over


def _tell(child: Process, local: Local, **order: object) -> None:
    assert child.stdin is not None
    child.stdin.write(f"{json.dumps({'local': local.model_dump_json(), **order})}\n".encode())


def python_running(module: str) -> list[str]:
    """It finds this very package, installed or not, and nothing in the working folder."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-P", "-c", code]


async def _start(logs: Path) -> Process:
    with (logs / "stderr.log").open("a") as stderr:
        return await asyncio.create_subprocess_exec(
            *python_running("zo_fed.launch.child"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C reaches the launcher alone
        )
