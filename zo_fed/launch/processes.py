"""Clients and the evaluator as child processes that never outlive their launcher."""

import asyncio
import json
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from zo_fed.errors import InputError, RunError
from zo_fed.federation.master import Master

log = logging.getLogger(__name__)


@asynccontextmanager
async def participants(master: Master, port: int) -> AsyncIterator[Coroutine[Any, Any, None]]:
    """Start them, and give a coroutine that raises the error of the first one to fail."""
    folder = master.folder
    roles = ["client"] * folder.spec.num_clients * master.needs_clients
    roles += ["evaluator"] * master.needs_evaluator
    local = folder.local.model_dump(mode="json") | {"rpc_master_port": port}
    if local["rpc_master_addr"] in ("0.0.0.0", "::", "[::]"):
        local["rpc_master_addr"] = "127.0.0.1"
    children: list[tuple[str, Process]] = []
    if roles:
        log.info("Starting %d processes, which load %s", len(roles), folder.spec.large_model)
    try:
        for role in roles:
            children.append((role, await _start(role, local, folder.path / "logs")))
        yield _watch(children)
    finally:
        # They hold nothing that the ledger does not.
        for _, child in children:
            with suppress(ProcessLookupError):
                child.kill()
        for _, child in children:
            await child.wait()


async def _start(role: str, local: dict[str, Any], logs: Path) -> Process:
    # The child finds this very package, installed or not, and nothing in the working directory.
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from zo_fed.launch.child import main; main()"
    with (logs / "stderr.log").open("a") as stderr:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", code, role),
            stdin=PIPE,
            stdout=PIPE,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C reaches the launcher alone
        )
    assert child.stdin is not None
    child.stdin.write(f"{json.dumps(local)}\n".encode())
    return child


async def _watch(children: list[tuple[str, Process]]) -> None:
    said: set[str] = set()

    async def watch(role: str, child: Process) -> None:
        assert child.stdout is not None
        error = None
        async for line in child.stdout:
            kind, _, text = line.decode(errors="replace").rstrip().partition(" ")
            if kind == "ERROR":
                error = text
            elif kind == "WARNING" and text not in said:
                said.add(text)
                log.warning("%s", text)
        if status := await child.wait():
            failure = InputError if status == InputError.exit_status else RunError
            ending = f"was killed by signal {-status}" if status < 0 else "crashed"
            hint = "; if memory ran out, `zo-fed simulate` needs one model only" * (status == -9)
            raise failure(error or f"a {role} process {ending}; see the run folder's logs{hint}")

    await asyncio.gather(*(watch(role, child) for role, child in children))
    await asyncio.Future()  # the master says when the run is over
