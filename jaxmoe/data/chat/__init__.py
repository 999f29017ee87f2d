"""Conversations as tokens, through the model's own chat template."""

from jaxmoe.data.chat.encoding import Chat, Example, TrainOn
from jaxmoe.data.chat.records import is_conversation

__all__ = ["Chat", "Example", "TrainOn", "is_conversation"]
