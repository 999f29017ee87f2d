"""Moving tokens to their experts and back, without dropping any."""

from jaxmoe.dispatch.dispatchers import (
    AllGather,
    AllToAll,
    Auto,
    RaggedAllToAll,
    choose_dispatcher,
    slot_rows,
)
from jaxmoe.dispatch.protocol import Dispatcher, LocalExperts, RoutedTokens

__all__ = [
    "AllGather",
    "AllToAll",
    "Auto",
    "Dispatcher",
    "LocalExperts",
    "RaggedAllToAll",
    "RoutedTokens",
    "choose_dispatcher",
    "slot_rows",
]
