"""Faster CPU replacements for a model's GELU and embedding modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import GELUActivation

from rlhf import backends
from rlhf.backends.cpu.buffers import recycled
from rlhf.backends.cpu.native import library
from rlhf.backends.modules import FunctionCtx, replace_module


class FastGELU(GELUActivation):
    """Our kernel shares one exponential between GELU and its derivative."""

    def forward(self, inputs: Tensor) -> Tensor:
        fast = library.takes(inputs, bf16_too=True) and backends.backend_for(inputs.device).uses("gelu")
        return _GELU.apply(inputs.contiguous()) if fast else super().forward(inputs)


class _GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return _run(inputs, None)

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> Tensor:
        return _run(ctx.saved_tensors[0], upstream.contiguous())


def _run(inputs: Tensor, upstream: Tensor | None) -> Tensor:
    results = torch.empty_like(inputs)
    library.call("gelu", inputs.view(-1), None if upstream is None else upstream.view(-1), results.view(-1))
    return results


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.shape, ctx.padding = ids, weight.shape, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[None, Tensor, None]:
        total = recycled(ctx.shape, gradient.dtype, gradient.device).zero_()
        total.index_add_(0, ctx.ids.flatten(), gradient.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            total[ctx.padding] = 0
        return None, total, None


class KernelEmbedding(nn.Embedding):
    """An embedding's gradient is mostly zeros, so it is kept sparse, or else written into pooled memory."""

    used_rows_only = False  # not `sparse`, which peft would apply to its own adapter

    def forward(self, ids: Tensor) -> Tensor:
        if self.used_rows_only:
            return F.embedding(ids, self.weight, self.padding_idx, sparse=True)
        if not ids.is_cpu or self.weight.dtype != torch.float32:
            return super().forward(ids)
        return _Lookup.apply(ids, self.weight, self.padding_idx)


def install(model: PreTrainedModel) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is GELUActivation:
            replace_module(model, name, FastGELU)
    if type(table := model.get_input_embeddings()) is nn.Embedding:
        name = next(name for name, module in model.named_modules() if module is table)
        replace_module(model, name, KernelEmbedding, table.num_embeddings, table.embedding_dim, table.padding_idx)
