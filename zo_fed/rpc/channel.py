"""A participant's stream to the master."""

import logging
from queue import SimpleQueue

import grpc

from zo_fed.errors import RunError
from zo_fed.federation.participant import Participant
from zo_fed.protocol import Up, federation_pb2_grpc
from zo_fed.rpc import settings

log = logging.getLogger(__name__)


def take_part(participant: Participant) -> None:
    """Wait for the master, then do as it says until the run finishes."""
    local = participant.local
    target = settings.target(local.rpc_master_addr, local.rpc_master_port)
    outbox: SimpleQueue[Up | None] = SimpleQueue()
    outbox.put(participant.hello())
    log.info("Connecting to the master at %s", target)
    with grpc.insecure_channel(target, settings.channel_options(local.rpc_master_addr)) as channel:
        try:
            grpc.channel_ready_future(channel).result(local.connect_timeout)
            for message in federation_pb2_grpc.FederationStub(channel).Join(iter(outbox.get, None)):
                if answer := participant.handle(message):
                    outbox.put(answer)
                if participant.finished:
                    return
            reason = "it closed the stream"
        except grpc.FutureTimeoutError:
            raise RunError(
                f"no master answered at {target} in {local.connect_timeout:g} s (--connect-timeout)"
            ) from None
        except grpc.RpcError as error:
            other_version = error.code() == grpc.StatusCode.UNIMPLEMENTED
            reason = "it speaks another protocol version" if other_version else str(error.details())
        finally:
            outbox.put(None)
    raise RunError(f"lost the master at {target}: {reason}")
