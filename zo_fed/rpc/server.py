"""The master's gRPC server: each stream is a peer of the roster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from zo_fed.config.options import Local
from zo_fed.errors import InputError, RunError
from zo_fed.federation.peer import Peer
from zo_fed.federation.race import race
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Up, federation_pb2_grpc
from zo_fed.rpc import settings

# For goodbyes to leave before the streams are cut.
_GRACE_SECONDS = 2


class Server:
    """Holds its port from the start, so that a port in use is known before a folder is made."""

    def __init__(self, local: Local) -> None:
        host = local.rpc_master_addr
        if not (local.insecure or settings.is_loopback(host)):
            raise InputError(
                f"--rpc_master_addr={host} is not a loopback address, and traffic is neither "
                "encrypted nor authenticated; on a network that you trust, add --insecure"
            )
        self._server = grpc.aio.server(options=settings.SERVER)
        try:
            self.port = self._server.add_insecure_port(settings.target(host, local.rpc_master_port))
        except RuntimeError:
            raise InputError(
                f"cannot listen on {settings.target(host, local.rpc_master_port)}: the port is in "
                "use, or the address is not this machine's; see --rpc_master_port and "
                "--rpc_master_addr"
            ) from None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def serving(self, roster: Roster) -> AsyncIterator[None]:
        self._roster = roster
        federation_pb2_grpc.add_FederationServicer_to_server(self, self._server)
        await self._server.start()
        try:
            yield
        finally:
            await self._server.stop(_GRACE_SECONDS)

    async def failure(self) -> None:
        """Raise the master's own error in serving a stream, such as a damaged ledger."""
        await self._failure

    async def Join(self, requests: AsyncIterator[Up], context: Any) -> None:  # noqa: N802
        peer = self._roster.connect()
        try:
            await race(self._read(peer, requests), self._write(peer, context))
        except RunError as error:
            if not self._failure.done():
                self._failure.set_exception(error)
        finally:
            self._roster.disconnect(peer)

    async def _read(self, peer: Peer, requests: AsyncIterator[Up]) -> None:
        async for message in requests:
            self._roster.receive(peer, message)

    async def _write(self, peer: Peer, context: Any) -> None:
        async for message in peer.messages():
            await context.write(message)
