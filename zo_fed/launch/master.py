"""`zo-fed master` and `zo-fed run`: a master on gRPC, alone or with its participants."""

import logging
from collections.abc import Sequence

from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.errors import InputError
from zo_fed.launch.hosting import open_master
from zo_fed.launch.processes import supervise
from zo_fed.master.race import race
from zo_fed.master.roster import Roster
from zo_fed.methods.method import WeightMethod
from zo_fed.methods.table import DEFAULT_METHOD, METHODS
from zo_fed.report.logs import keep_off_screen
from zo_fed.rpc import settings
from zo_fed.rpc.server import Server

log = logging.getLogger(__name__)


async def serve(given: Given, local: Local, command: Sequence[str], *, launching: bool) -> None:
    _check_runs_over_grpc(given.values.get("method", DEFAULT_METHOD))
    if launching and "rpc_master_port" not in local.model_fields_set:
        local = local.model_copy(update={"rpc_master_port": 0})
    if launching:  # a child that is refused or lost has its own message
        keep_off_screen(Roster.__module__)
    server = Server(local)
    with open_master(given, local, command, "launched" if launching else "separate") as master:
        _check_runs_over_grpc(master.folder.spec.method)
        log.info("Listening on %s", settings.target(local.rpc_master_addr, server.port))
        address = {
            "rpc_master_addr": settings.reachable(local.rpc_master_addr),
            "rpc_master_port": server.port,
        }
        nearby = master.folder.local.model_copy(update=address)
        master.folder.publish(nearby)
        async with server.serving(master):
            children = [supervise(master, nearby)] if launching else []
            await race(master.run(), server.watch(), *children)
            if not launching:
                await master.tell_latecomers()


def _check_runs_over_grpc(method: str) -> None:
    if issubclass(METHODS[method], WeightMethod):
        raise InputError(f"--method={method} would send weights; use `zo-fed simulate`")
