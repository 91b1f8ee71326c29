"""`npuval.toml`, as typed data."""

from npuval.config.loading import load_config
from npuval.config.schema import Config, Node

__all__ = ["Config", "Node", "load_config"]
