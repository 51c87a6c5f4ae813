"""The options that belong to one client."""

from zo_fed.config.section import Folder, Section, option


class ClientOptions(Section):
    """A client"""

    client_id: int | None = option(
        None,
        "The client's id, counted from 0. By default it comes from the credentials, or the master "
        "assigns a free one.",
        ge=0,
        lt=10**6,
    )
    dp_record: Folder | None = option(
        None,
        "The file in which a client with its own --dp-epsilon records what it has spent. By "
        "default it is under ~/.local/state/zo-fed.",
    )
