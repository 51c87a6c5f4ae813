"""The options that say how a process reaches the others."""

from zo_fed.config.section import Folder, Section, option


class ConnectionOptions(Section):
    """The connection"""

    rpc_master_addr: str = option(
        "127.0.0.1",
        "The master's host name or address. For the master itself, it is the address to listen on.",
        min_length=1,
    )
    rpc_master_port: int = option(
        4242,
        "The master's port. `zo-fed run` picks a free one unless you give this.",
        ge=0,
        le=65535,
    )
    credentials: Folder | None = option(
        None,
        "The folder with this participant's key and certificate, from `zo-fed provision` or "
        "`zo-fed sign`. It is needed between machines. On one machine, credentials are made for "
        "you.",
    )
    insecure: bool = option(
        False,
        "Connect without TLS. Anyone who can reach the master can then join the run and read its "
        "messages.",
    )
    connect_timeout: float = option(
        600,
        "How many seconds a participant keeps trying to reach its master, at the start and after "
        "losing it.",
        gt=0,
    )
