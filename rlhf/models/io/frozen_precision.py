"""The precision of an inference-only model: a reward model, or one in `chat` or `compare`."""

import torch

from rlhf.backends import backend_for
from rlhf.data.readers.builtin import review_openers
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.io.descriptions import Description
from rlhf.models.weights.precision import FP32, Precision


def frozen_options(name: str, device: torch.device) -> list[Precision]:
    """Returns the precisions to try on a GPU, fastest first."""
    if name != "auto":
        return [Precision(name, half_weights=True) if name in ("bf16", "fp16") else FP32]
    fast = backend_for(device).fast_precisions()
    return [*(Precision(name, half_weights=True) for name in fast), Precision(fast[0]), FP32]


def stored_dtype(description: Description, options: list[Precision]) -> torch.dtype | str:
    """Returns the dtype to load in: the stored one if the model may run in 16 bits and has no adapter to merge."""
    return "auto" if options[0].half_weights and not description.is_adapter else torch.float32


def probe_texts(chat: ChatFormat) -> list[list[int]]:
    """Returns fixed texts, so that every rank and every resumed run chooses the same precision."""
    openers = review_openers()
    return [chat.document(". ".join(openers[start::401])) for start in range(0, 400, 25)]
