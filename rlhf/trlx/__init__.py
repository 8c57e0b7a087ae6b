"""trlx's interface. A script that says `from rlhf import trlx` in place of `import trlx` runs on this toolkit."""

from rlhf.trlx.entry import Trainer, train

__all__ = ["Trainer", "train"]
