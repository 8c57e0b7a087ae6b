"""The output head's softmax, written for `torch.compile`."""

import torch
from torch import Tensor


def score_(logits: Tensor, targets: Tensor, scale: Tensor, leave_gradient: bool) -> Tensor:
    """Implements `Backend.score_`. Once compiled, it makes no fp32 copy of the logits."""
    shifted = (logits.float() - logits.amax(-1, keepdim=True)) * scale
    logprobs = shifted - shifted.exp().sum(-1, keepdim=True).log()
    picked = logprobs.gather(1, targets)
    if leave_gradient:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        logits.copy_(torch.where(is_target, picked.expm1(), logprobs.exp()))
    return picked[:, 0]
