"""python -m benchmarks.load [--clients 1000 --sampled 100] [--only crowd|ledger]

One master under load, over loopback with mutual TLS. Its clients have no model and answer at once.
"""

import argparse
import asyncio
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np

from benchmarks.roles import free_port
from benchmarks.runs import peak_megabytes, print_header, print_row, read_lines
from benchmarks.specs import given_of, rge_entry
from zo_fed.config.local import Local
from zo_fed.participant.secure_client import SecureClients
from zo_fed.protocol import Down, Hello, Instruction, Ready, Reply, Row, Up
from zo_fed.protocol.federation_pb2_grpc import FederationStub
from zo_fed.rpc import settings
from zo_fed.rpc.credentials import Credentials, find_credentials
from zo_fed.store.folder import open_run

PINS = {"weights": "0" * 32}
# With as many digits as a model's, since each round's line stores one.
SKETCH = [412.34567, -1.2345678, 0.12345678, 2.3456789, -0.3456789]


def answer(message: Down) -> Up | None:
    """What a client without a model says."""
    if message.HasField("welcome"):
        return Up(ready=Ready(pins=PINS))
    if not message.HasField("instruction"):
        return None
    asked = message.instruction
    reply = Reply(base_round=asked.base_round)
    rows = [] if asked.kind == Instruction.CHECK else [Row(values=[1] * 5)]
    for client_id in asked.client_ids:
        reply.measurements.add(client_id=client_id, rows=rows, loss=1)
    if asked.kind != Instruction.CATCH_UP:
        reply.sketch.extend(SKETCH)
    return Up(reply=reply)


class Masking:
    """Answers in the same way, under secure aggregation."""

    def __init__(self, own: Credentials, records: Path, cohort: int) -> None:
        self._own, self._records, self._cohort = own, records, cohort

    def __call__(self, message: Down) -> Up | None:
        said, asked = answer(message), message.instruction
        if message.HasField("welcome"):
            id = message.welcome.client_id
            self._clients = SecureClients(self._own, message.welcome.run, [id], self._records)
            self._client = self._clients.by_id[id]
            said.ready.keys.append(self._client.signed_key)
        elif said and asked.kind == Instruction.MASK:
            said.reply.measurements[0].CopyFrom(self._clients.mask(asked)[0])
        elif said and asked.kind == Instruction.MEASURE:
            own = said.reply.measurements[0]
            own.CopyFrom(self._client.withhold(own, asked, 1, b"", self._cohort))
        return said


def run_clients(count: int, port: int, watch, seconds: float = 0, secure: bool = False) -> None:
    """Each has its own connection, and takes that long to measure. `watch` is called meanwhile."""
    with tempfile.TemporaryDirectory() as records:
        asyncio.run(_clients(count, port, watch, seconds, Path(records) if secure else None))


async def _clients(count: int, port: int, watch, seconds: float, records: Path | None) -> None:
    own = find_credentials(Local(), "")
    secured = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
    options = settings.channel_options("127.0.0.1")

    async def client() -> None:
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", secured, options) as channel:
            stream = FederationStub(channel).Join(wait_for_ready=True)
            await stream.write(Up(hello=Hello(options="{}")))
            respond = Masking(own, records, count) if records else answer
            while reply := respond(await stream.read()):
                if seconds and reply.reply.measurements:
                    await asyncio.sleep(seconds)
                try:
                    await stream.write(reply)
                except (asyncio.InvalidStateError, grpc.RpcError):  # the run ended meanwhile
                    return

    everyone = asyncio.gather(*(client() for _ in range(count)))
    while not (await asyncio.wait([everyone], timeout=0.25))[0]:
        watch()
    everyone.result()


@contextmanager
def master(folder: Path, *flags: str):
    """Gives the process and its port, once it listens."""
    port = free_port()
    command = ["master", f"--output-dir={folder}", f"--rpc_master_port={port}", *flags]
    with subprocess.Popen(
        [sys.executable, "-m", "zo_fed", *command], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            next(line for line in process.stdout if line.startswith("Listening"))
            yield process, port
            process.communicate()
        finally:
            process.kill()
    assert process.returncode == 0


def serve(process, port: int, count: int, secure: bool = False) -> float:
    """Returns the master's peak memory."""
    peaks = [peak_megabytes(process.pid)]

    def watch() -> None:
        if process.poll() is None:
            peaks.append(peak_megabytes(process.pid))

    run_clients(count, port, watch, secure=secure)
    return max(peaks)


def crowd(folder: Path, count: int, sampled: int, rounds: int, secure: bool = False) -> None:
    sizes = [f"--num-clients={count}", f"--num-sample-clients={sampled}", f"--iterations={rounds}"]
    sizes += ["--secure-aggregation"] if secure else []
    with master(folder, *sizes, "--lr=1", "--eval-iterations=0") as (process, port):
        memory = serve(process, port, count, secure)
    lines = read_lines(folder)[0]
    assert all(len(line["clients"]) == sampled for line in lines)
    rate = rounds / lines[-1]["train_seconds"]
    case = f"{count:,} clients, {sampled} sampled" + (", secure aggregation" if secure else "")
    print_row(case, f"{rate:.1f} rounds a second, {memory:.0f} MB")


def write_ledger(folder: Path, rounds: int) -> None:
    """Straight into the database, since a million commits would take a quarter of an hour."""
    given = given_of(num_clients=1, iterations=rounds + 1, lr=5e-6, eval_iterations=0)
    with open_run(given, Local(output_dir=folder), separate=True) as run:
        run.begin(PINS)
    rng = np.random.default_rng(0)

    def row(r: int) -> tuple:
        entry = rge_entry(run.spec, r, rng.normal(size=5))
        line = {"event": "round", "round": r, "loss": rng.random(), "seconds": 2.412345}
        line |= {"clients": [0, 2], "train_seconds": 2.412345 * r, "forward_passes": 384 * r}
        line |= {"bytes_up": 150 * r, "bytes_down": 190 * r, "base_sketch": SKETCH}
        data = entry.SerializeToString()
        return r, data, zlib.crc32(data), json.dumps(line)

    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        database.executemany("INSERT INTO entries VALUES (?,?,?,?)", map(row, range(1, rounds + 1)))


def long_ledger(folder: Path, rounds: int) -> None:
    write_ledger(folder, rounds)
    start = time.perf_counter()
    with master(folder) as (process, port):
        opened = time.perf_counter()
        memory = serve(process, port, 1)
        served = time.perf_counter() - opened
    print_row(
        f"A ledger of {rounds:,} rounds",
        f"Listening {opened - start:.2f} s after the command; served whole in {served:.1f} s; "
        f"{memory:.0f} MB",
    )


def prepare_for_crowds() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--sampled", type=int, default=100)
    parser.add_argument("--only", choices=["crowd", "ledger"])
    arguments = parser.parse_args()
    prepare_for_crowds()
    print_header("Load", "The master")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "ledger":
            crowd(Path(scratch, "crowd"), arguments.clients, arguments.sampled, 600)
            for count in (arguments.sampled, arguments.clients):
                crowd(Path(scratch, f"secure-{count}"), count, arguments.sampled, 60, secure=True)
        if arguments.only != "crowd":
            for rounds in (1_000, 1_000_000):
                long_ledger(Path(scratch, str(rounds)), rounds)


if __name__ == "__main__":
    main()
