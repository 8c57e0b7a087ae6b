"""RLHF for Hugging Face models. `rlhf.train` is imported on first use, so `import rlhf` stays quick."""

from typing import Any

__version__ = "0.2.0"
__all__ = ["Event", "InputError", "Result", "RunError", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    from rlhf import api

    return getattr(api, name)
