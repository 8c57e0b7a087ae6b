"""Products of fp32 matrices by our own CPU kernel: exactly, or with each factor scaled and rounded to 16 bits."""

import torch
from torch import Tensor

from rlhf.models.buffers import recycled
from rlhf.models.native import library


def own_product(
    result: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    add: bool = False,
    int16: bool = False,
    prepacked: Tensor | None = None,
) -> Tensor:
    """`result[:] = left @ right + bias`, or `+=` with `add`."""
    fits = left.shape[1] == len(right) and result.shape == (len(left), right.shape[1]) and result.stride(1) == 1
    if not (fits and left.numel() and right.numel() and all(map(library.takes, (result, left, right)))):
        result = result.addmm_(left, right, beta=int(add))  # which also explains what does not fit
        return result if bias is None else result.add_(bias)
    bias = None if bias is None else bias.to(left).expand(right.shape[1]).contiguous()
    library.call("product", result, _readable(left), _readable(right), prepacked, bias, add, int16)
    return result


class OwnPrepacked:
    """A weight [out, in] as the kernel reads it, which spares each product its copying and rounding."""

    def __init__(self, weight: Tensor, int16: bool) -> None:
        self.right, self.int16 = _readable(weight.t()), int16
        self.packed = recycled((library.call("prepack", self.right, None, int16),), torch.float32, weight.device)
        library.call("prepack", self.right, self.packed, int16)

    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """`rows @ weight.T + bias` in `dtype`, with no autograd."""
        result = recycled((len(rows), self.right.shape[1]), torch.float32, rows.device)
        return own_product(result, rows.float(), self.right, bias, int16=self.int16, prepacked=self.packed).to(dtype)


def _readable(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.contiguous()
