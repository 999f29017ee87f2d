"""Moving tokens to their experts and back, without dropping any."""

from jaxmoe.dispatch.dispatchers import (
    AllGather,
    AllToAll,
    Dispatcher,
    LocalExperts,
    RaggedAllToAll,
    RoutedTokens,
    choose_dispatcher,
    slot_rows,
)

__all__ = [
    "AllGather",
    "AllToAll",
    "Dispatcher",
    "LocalExperts",
    "RaggedAllToAll",
    "RoutedTokens",
    "choose_dispatcher",
    "slot_rows",
]
