"""What a Llama-style layer computes between its matmuls, forward and backward. A GPU compiles each into one kernel.

All of it is computed in fp32. The backward passes are written out, so that a forward pass runs the same kernel with
gradients and without, and so rounds alike. A norm multiplies by `weight + offset`.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

GATES = ("silu", "gelu_pytorch_tanh")


def add_norm(
    hidden: Tensor, branch: Tensor | None, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor]:
    """Returns `hidden + branch` if there is a branch, and that sum's RMS norm in `dtype`."""
    total = hidden if branch is None else (hidden.float() + branch.float()).to(hidden.dtype)
    exact = total.float()
    return None if branch is None else total, (exact * _inverse_rms(exact, eps) * (weight.float() + offset)).to(dtype)


def add_norm_backward(
    grad_normed: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    branch_dtype: torch.dtype | None,
    of_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of `hidden`, `branch` and `weight`."""
    gradient, for_weight = _norm_backward(grad_normed.float(), total.float(), weight.float() + offset, eps)
    gradient = gradient if grad_total is None else gradient + grad_total.float()
    return (
        gradient.to(total.dtype),
        gradient.to(branch_dtype) if branch_dtype else None,
        for_weight.sum(0).to(weight.dtype) if of_weight else None,
    )


def rotate_heads(
    heads: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    queries: int,
    eps: float,
    offset: float,
) -> Tensor:
    """Normalises the heads if there are weights, and applies RoPE. `heads` holds `queries` query heads, then keys."""
    exact = heads.float()
    if query_weight is None or key_weight is None:
        return rotated(exact, cos, sin).to(heads.dtype)
    weight = _head_weights(query_weight, key_weight, queries, heads.shape[1]) + offset
    return (rotated(exact * weight, cos, sin) * _inverse_rms(exact, eps)).to(heads.dtype)


def rotate_heads_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    heads: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
    of_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of the query, key and value heads together, and that of each head's weight."""
    gradient, for_weights = rotated(torch.cat([grad_query, grad_key], 1).float(), cos, -sin), None
    if query_weight is not None and key_weight is not None:
        weight = _head_weights(query_weight, key_weight, grad_query.shape[1], heads.shape[1]) + offset
        gradient, by_token = _norm_backward(gradient, heads.float(), weight, eps)
        for_weights = by_token.sum(0) if of_weights else None
    return torch.cat([gradient.to(heads.dtype), grad_value], 1), for_weights


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to the first 2 * pairs dimensions of [tokens, heads, head size]. Tables are [tokens, 1, pairs]."""
    pairs = cos.shape[2]
    halves, signs = heads[..., : 2 * pairs].unflatten(2, (2, pairs)), torch.arange(-1, 2, 2, device=heads.device)
    turned = (halves * cos[:, :, None] + halves.flip(2) * (sin[:, :, None] * signs[:, None])).flatten(2)
    return turned if 2 * pairs == heads.shape[2] else torch.cat([turned, heads[..., 2 * pairs :]], 2)


def gate(inputs: Tensor, activation: str) -> Tensor:
    """`inputs` holds the gate's projection, and then the up projection."""
    gates, ups = inputs.float().chunk(2, 1)
    return (_activated(gates, activation) * ups).to(inputs.dtype)


def gate_backward(gradient: Tensor, inputs: Tensor, activation: str) -> Tensor:
    (gates, ups), exact = inputs.float().chunk(2, 1), gradient.float()
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(exact * ups, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(exact * ups, gates, approximate="tanh")
    return torch.cat([grad_gates.to(inputs.dtype), (exact * _activated(gates, activation)).to(inputs.dtype)], 1)


def _activated(gates: Tensor, activation: str) -> Tensor:
    return F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")


def _inverse_rms(exact: Tensor, eps: float) -> Tensor:
    return (exact.square().mean(-1, keepdim=True) + eps).rsqrt()


def _norm_backward(gradient: Tensor, exact: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the input's gradient, and each token's part of the weight's."""
    scale, weighted = _inverse_rms(exact, eps), gradient * weight
    along = (weighted * exact).mean(-1, keepdim=True) * scale.square()
    return (weighted - exact * along) * scale, gradient * exact * scale


def _head_weights(query_weight: Tensor, key_weight: Tensor, queries: int, heads: int) -> Tensor:
    is_query = torch.arange(heads, device=query_weight.device)[:, None] < queries
    return torch.where(is_query, query_weight.float(), key_weight.float())
