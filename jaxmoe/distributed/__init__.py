"""Processes and their devices: starting them, finding them, and keeping them in step."""

from jaxmoe.distributed.start import start_distributed

__all__ = ["start_distributed"]
