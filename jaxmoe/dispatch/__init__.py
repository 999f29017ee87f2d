"""Moving tokens to their experts and back, without dropping any."""

from jaxmoe.dispatch.dispatchers import (
    AllGather,
    AllToAll,
    LocalExperts,
    RaggedAllToAll,
    Tokens,
    Transport,
    choose_transport,
    slot_rows,
)

__all__ = [
    "AllGather",
    "AllToAll",
    "LocalExperts",
    "RaggedAllToAll",
    "Tokens",
    "Transport",
    "choose_transport",
    "slot_rows",
]
