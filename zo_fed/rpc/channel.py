"""A participant's streams to the master, one after another until the run is over."""

import logging
import time
from collections.abc import Iterator
from queue import SimpleQueue

import grpc

from zo_fed.errors import InputError, RunError, printable
from zo_fed.participant.session import Participant
from zo_fed.protocol import Down, Goodbye, RunStatus, StatusRequest, Up
from zo_fed.protocol.federation_pb2_grpc import FederationStub
from zo_fed.protocol.signed_keys import Credentials
from zo_fed.rpc import settings
from zo_fed.rpc.credentials import find_credentials
from zo_fed.rpc.options import ConnectionOptions
from zo_fed.rpc.provision import EVALUATOR, MASTER

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_ATTEMPTS = 0.3
# Within this time, the master notices if the holder of an id is dead.
_OCCUPIED_SECONDS = settings.SILENCE_SECONDS + 3


def take_part(participant: Participant) -> None:
    """Do as the master says until the run finishes, and join again whenever a stream breaks."""
    local = participant.local
    name = f"client-{local.client_id}" if participant.measures else EVALUATOR
    credentials, target = find_credentials(local, name), _target(local)
    participant.credentials = lambda: credentials
    log.info("Connecting to the master at %s", target)
    lost, occupied = time.monotonic(), None
    while True:
        welcomed, trouble = False, "it closed the stream"
        try:
            for message in _stream(participant, credentials):
                welcomed |= message.HasField("welcome")
        except grpc.RpcError as error:
            trouble = _explain(error, local)
        goodbye, now = participant.goodbye, time.monotonic()
        if goodbye and goodbye.cause == Goodbye.FINISHED:
            return
        if welcomed:
            lost, occupied = now, None
            if not goodbye or goodbye.cause == Goodbye.LATER:
                wait = f"{local.connect_timeout:g} s (--connect-timeout)"
                log.info("Lost the master, and waiting up to %s for its return", wait)

        if goodbye and goodbye.cause == Goodbye.OCCUPIED:
            occupied = occupied or now
            if now - occupied >= min(_OCCUPIED_SECONDS, local.connect_timeout):
                raise InputError(f"refused by the master: {goodbye.reason}")
            if occupied == now:
                log.info("Waiting for a free id: %s", goodbye.reason)
        elif now - lost > local.connect_timeout:
            raise RunError(
                f"no master answered at {target} in {local.connect_timeout:g} s "
                f"(--connect-timeout): {goodbye.reason if goodbye else trouble}"
            )
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def ask_status(local: ConnectionOptions) -> RunStatus:
    with open_channel(local, find_credentials(local, MASTER)) as channel:
        try:
            status: RunStatus = FederationStub(channel).Status(StatusRequest(), timeout=10)
        except grpc.RpcError as error:
            trouble = _explain(error, local)
            raise RunError(f"no master answered at {_target(local)}: {trouble}") from None
    return status


def open_channel(local: ConnectionOptions, credentials: Credentials | None) -> grpc.Channel:
    options = settings.channel_options(local.rpc_master_addr)
    if credentials is None:
        return grpc.insecure_channel(_target(local), options)
    secured = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    return grpc.secure_channel(_target(local), secured, options)


def _stream(participant: Participant, credentials: Credentials | None) -> Iterator[Down]:
    """One attempt. Gives each message once the participant has dealt with it."""
    outbox: SimpleQueue[Up | None] = SimpleQueue()
    outbox.put(participant.hello())
    with open_channel(participant.local, credentials) as channel:
        try:
            for message in FederationStub(channel).Join(iter(outbox.get, None)):
                if answer := participant.handle(message):
                    outbox.put(answer)
                yield message
                if participant.goodbye:
                    return
        finally:
            outbox.put(None)


def _explain(error: grpc.RpcError, local: ConnectionOptions) -> str:
    """Why an attempt failed. Raises if another would fail alike."""
    details, master = printable(error.details() or ""), f"the master at {_target(local)}"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        raise RunError(f"{master} speaks another version of the protocol")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        raise RunError(f"a message to or from {master} is over the size limit")
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        raise InputError(f"refused by {master}: {details}")
    if error.code() != grpc.StatusCode.UNAVAILABLE:
        return details
    # Every failure to connect has this one status, so only its text tells a fault of TLS.
    if "certificate" in details.lower() or "verification" in details:
        raise InputError(
            f"{master} belongs to another user or federation; --credentials must come from the "
            "same `zo-fed provision` as its own"
        )
    if "WRONG_VERSION_NUMBER" in details:
        raise InputError(f"{master} does not use TLS; if it has --insecure, every role needs that")
    if local.insecure and "Socket closed" in details:
        return "it closed the connection, as it does if it uses TLS; leave out --insecure"
    return details.rpartition(": ")[2]


def _target(local: ConnectionOptions) -> str:
    return settings.target(settings.reachable(local.rpc_master_addr), local.rpc_master_port)
