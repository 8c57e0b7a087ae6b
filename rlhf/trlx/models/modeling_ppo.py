"""Where trlx scripts look for `PPOConfig`."""

from rlhf.trlx.data.configs import PPOConfig

__all__ = ["PPOConfig"]
