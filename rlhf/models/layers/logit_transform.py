"""What a model does to its logits after the output head's matmul. The fused head must do the same."""

import functools
import warnings
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rlhf.models.structure import buildable, language_model_loader, layer_stacks


class LogitTransform(NamedTuple):
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return (scaled / self.cap).tanh() * self.cap if self.cap else scaled


_observed: dict[str, LogitTransform | None] = {}


def observed_transform(config: PreTrainedConfig) -> LogitTransform | None:
    """Finds it for a model whose family has no file. Returns None unless a scale and a cap describe it fully."""
    if (key := config.to_json_string(use_diff=False)) not in _observed:
        _observed[key] = None if config.is_encoder_decoder else _observe(config)
    return _observed[key]


def _observe(config: PreTrainedConfig) -> LogitTransform | None:
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            given, found = _through_the_model(buildable(config))
    except Exception:  # any model's code runs here, and one that cannot be probed keeps its own head
        return None
    scale = round(float(found[0] / given[0]), 12)
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    transform = LogitTransform(scale, float(found.max()) if found.max() < scale * given.max() / 2 else None)
    return transform if found.shape == given.shape and torch.allclose(transform(given), found, rtol=1e-5) else None


def _through_the_model(config: PreTrainedConfig) -> tuple[Tensor, Tensor]:
    """Runs a model without layers or weights, whose head outputs known numbers. Returns those, and its logits."""
    with torch.device("meta"):
        model = getattr(transformers, language_model_loader(config)).from_config(config).eval()
    for stack in layer_stacks(model):
        del stack[:]
    # Every weight reads as NaN and takes no memory, so a use of one after the head shows.
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            filler = torch.tensor(torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
            wrap = functools.partial(nn.Parameter, requires_grad=False) if name in module._parameters else torch.detach
            setattr(module, name, wrap(filler.expand(tensor.shape)))
    head = model.get_output_embeddings()
    given = torch.logspace(-4, 6, head.out_features, dtype=torch.float64)
    given[1::2] *= -1
    head.forward = lambda _: given.clone()[None, None]
    ids = torch.zeros(1, 1, dtype=torch.long)
    return given, model(input_ids=ids, use_cache=False).logits.flatten().double()
