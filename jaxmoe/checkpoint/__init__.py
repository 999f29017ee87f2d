"""Checkpoints that know no layout, written in the background and checked before use."""

from jaxmoe.checkpoint.folder import Checkpoints

__all__ = ["Checkpoints"]
