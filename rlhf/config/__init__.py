"""The typed config, and how it is stacked from presets, files and flags."""

from rlhf.config.schema import Config
from rlhf.config.stack import load_config

__all__ = ["Config", "load_config"]
