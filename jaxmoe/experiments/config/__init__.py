"""A run's settings: their keys, the TOML file that holds them, and what they build.

The tables import what they build only when they build it, so that a mistake in a config is
reported before JAX has loaded.
"""

from jaxmoe.experiments.config.loading import Config, format_override, load_config, parse_override

__all__ = ["Config", "format_override", "load_config", "parse_override"]
