"""A run's config: its keys, its TOML file, and the library objects that it builds.

The config classes import JAX only inside `build`, so a mistake in a config is reported without
waiting for JAX to load.
"""

from jaxmoe.experiments.config.loading import Config, load_config
from jaxmoe.experiments.config.syntax import format_override, parse_override

__all__ = ["Config", "format_override", "load_config", "parse_override"]
