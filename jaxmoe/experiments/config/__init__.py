"""A run's settings: their keys, the TOML file that holds them, and what they build."""

from jaxmoe.experiments.config.loading import Config, format_override, load_config, parse_override

__all__ = ["Config", "format_override", "load_config", "parse_override"]
