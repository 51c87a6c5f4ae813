"""The master's gRPC server: each stream is a peer of the roster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from zo_fed.errors import InputError, RunError
from zo_fed.master.master import Master
from zo_fed.master.peer import Identity, Peer, Stage
from zo_fed.master.race import race
from zo_fed.master.roster import REVOKED
from zo_fed.master.status import live_status
from zo_fed.protocol import Goodbye, RunStatus, StatusRequest, Up, federation_pb2_grpc
from zo_fed.protocol.replies import Refusal
from zo_fed.protocol.signed_keys import OWNER
from zo_fed.rpc import settings
from zo_fed.rpc.credentials import find_credentials, identify, revoked
from zo_fed.rpc.options import ConnectionOptions
from zo_fed.rpc.provision import MASTER

SERVICE = "zo_fed.v2.Federation"
# For goodbyes to leave before the streams are cut.
_GRACE_SECONDS = 2
HELLO_SECONDS = 20.0
_SECONDS_BETWEEN_LOOKS = 0.2  # at the list of revoked names


class Server:
    """Holds its port from the start, so that a port in use is known before a folder is made."""

    def __init__(self, local: ConnectionOptions) -> None:
        self._own = own = find_credentials(local, MASTER)
        if own and own.name not in (MASTER, OWNER):
            raise InputError(f"--credentials: these are for {own.name}, not for the master")
        self._keys = local.credentials
        self._revoked = revoked(self._keys) if self._keys else []
        self._server = grpc.aio.server(options=settings.SERVER)
        target = settings.target(local.rpc_master_addr, local.rpc_master_port)
        try:
            if own is None:
                self.port = self._server.add_insecure_port(target)
            else:
                secured = grpc.ssl_server_credentials(
                    [(own.key, own.certificate)], own.authority, require_client_auth=True
                )
                self.port = self._server.add_secure_port(target, secured)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {target}: the port is in use, or the address is not this "
                "machine's; see --rpc-master-port and --rpc-master-addr"
            ) from None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def serving(self, master: Master) -> AsyncIterator[None]:
        self._master, self._roster = master, master.roster
        self._roster.revoke(self._revoked)
        federation_pb2_grpc.add_FederationServicer_to_server(self, self._server)
        checks = health.aio.HealthServicer()
        await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        await self._server.start()
        try:
            yield
        finally:
            await checks.enter_graceful_shutdown()
            await self._server.stop(_GRACE_SECONDS)
            # gRPC prints a traceback for a stream's task that the closing loop has to cancel.
            if streams := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(streams, timeout=1)

    async def watch(self) -> None:
        """Shut out whoever is revoked. Raise an error in serving, such as a damaged ledger."""
        while not (await asyncio.wait([self._failure], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
            names = revoked(self._keys) if self._keys else []
            if {identity.name for identity in names} != self._roster.revoked:
                self._roster.revoke(names)
        self._failure.result()

    async def Status(self, request: StatusRequest, context: Any) -> RunStatus:  # noqa: N802
        if (identity := self._identify(context)) and identity.name in self._roster.revoked:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, REVOKED)
        return live_status(self._master)

    async def Join(self, requests: AsyncIterator[Up], context: Any) -> None:  # noqa: N802
        identity = self._identify(context)
        peer = self._roster.connect(identity or Identity())
        if identity is None:
            self._roster.refuse(peer, Refusal("its credentials are not a participant's"))
        elif identity.name in self._roster.revoked:
            self._roster.refuse(peer, Refusal(REVOKED))
        timer = asyncio.get_running_loop().call_later(HELLO_SECONDS, self._end_if_mute, peer)
        try:
            await race(self._read(peer, requests), self._write(peer, context))
        except RunError as error:
            if not self._failure.done():
                self._failure.set_exception(error)
        finally:
            timer.cancel()
            self._roster.disconnect(peer)

    def _identify(self, context: Any) -> Identity | None:
        if self._own is None:
            return Identity()
        return identify(context.auth_context()["x509_common_name"][0].decode())

    async def _read(self, peer: Peer, requests: AsyncIterator[Up]) -> None:
        try:
            async for message in requests:
                if not self._master.inbox.receive(peer, message):
                    break
            else:
                return
        except DecodeError:
            self._roster.refuse(peer, Refusal("its message is malformed"))
        await asyncio.sleep(_GRACE_SECONDS)  # nothing more is read while its goodbye leaves

    async def _write(self, peer: Peer, context: Any) -> None:
        # Entries repeat their family, rule and address, so a page of them shrinks to under half.
        context.set_compression(grpc.Compression.Gzip)
        with suppress(grpc.aio.BaseError):  # the stream broke
            async for message in peer.messages():
                if len(message.instruction.entries) < 2:
                    context.disable_next_message_compression()
                await context.write(message)

    def _end_if_mute(self, peer: Peer) -> None:
        if peer.stage == Stage.CONNECTED:
            self._roster.refuse(peer, Refusal("it said no hello", Goodbye.LATER))
