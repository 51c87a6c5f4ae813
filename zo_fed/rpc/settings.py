"""Addresses, and gRPC options with the reason for each."""

import ipaddress
import socket

_KEEPALIVE = [
    # Ping a silent peer. gRPC's own threads answer, however long Python computes.
    ("grpc.keepalive_time_ms", 5_000),
    # Newer releases read the second of these, which defaults to a minute, and older ones the first.
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    # An idle stream carries no data for as long as a round takes.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]

SERVER = [
    *_KEEPALIVE,
    # Below the participants' keepalive, or "too many pings" ends a long round.
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    # Otherwise a second master binds the same port and takes half of the clients.
    ("grpc.so_reuseport", 0),
]


def channel_options(host: str) -> list[tuple[str, int]]:
    return [
        *_KEEPALIVE,
        # A participant that starts before its master finds it within a second, not two minutes.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # An http_proxy in the environment would swallow a local run's connections.
        ("grpc.enable_http_proxy", int(not is_loopback(host))),
    ]


def target(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
