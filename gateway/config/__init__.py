"""The configuration: `settings` holds its values, and `load` makes them from a file or flags."""

from gateway.config.problems import ConfigError
from gateway.config.settings import Settings

__all__ = ["ConfigError", "Settings"]
