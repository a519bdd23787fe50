"""Mistakes in a configuration."""


class ConfigError(Exception):
    pass
