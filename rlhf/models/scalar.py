"""Models that give a sequence, or each of its positions, a number: reward models and critics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from rlhf.models.forward.packed_model import packed_states
from rlhf.models.forward.plain import pad, select, showing
from rlhf.models.language_model import input_images, inputs_of
from rlhf.models.layers.layout import can_pack, enable_packing
from rlhf.models.structure import text_body, text_config
from rlhf.types import Images, Ints, Tokens


class ScalarModel(nn.Module):
    """Wraps a Hugging Face sequence classifier."""

    def __init__(self, model: PreTrainedModel, attention_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.model = model
        self.packs = can_pack(model.config)
        self.options = {"use_cache": False} if hasattr(text_config(model.config), "use_cache") else {}
        if self.packs:
            enable_packing(model, attention_dtype)

    def forward(
        self, sequences: Sequence[Ints], type_ids: Sequence[Ints] | None = None, images: Sequence[Images] = ()
    ) -> Tensor:
        """Returns the logits, [sequences, labels], in fp32."""
        config = self.model.config
        if not self.packs:
            logits = self._padded(sequences, type_ids, images)
        elif getattr(config, "pooling", None) == "mean":
            lengths = [len(ids) for ids in sequences]
            scores = self._score(
                packed_states(self.model, sequences, [np.arange(length) for length in lengths], images)
            )
            logits = torch.stack([part.mean(0) for part in scores.split(lengths)])
        else:
            logits = self._score(packed_states(self.model, sequences, [self._last(ids) for ids in sequences], images))
        return logits + getattr(config, "score_offset", 0.0)

    def values(self, batch: Sequence[Tokens]) -> Tensor:
        """Returns the score at the position before each target, which is what a critic predicts."""
        return self._score(self.states(batch))[:, 0] + getattr(self.model.config, "score_offset", 0.0)

    def states(self, batch: Sequence[Tokens]) -> Tensor:
        sequences, positions = [inputs_of(t) for t in batch], [t.targets - 1 for t in batch]
        if self.packs:
            return packed_states(self.model, sequences, positions, input_images(batch))
        ids, mask = pad(sequences, self.model.device)
        with showing(self.model, ids, sequences, input_images(batch)) as inputs:
            output = self.model.base_model(**inputs, attention_mask=mask, **self.options)
        return select(output.last_hidden_state, positions)

    def _padded(self, sequences: Sequence[Ints], type_ids: Sequence[Ints] | None, images: Sequence[Images]) -> Tensor:
        """transformers finds a sequence's end by the pad id. A model with none uses an id that ends no sequence."""
        config, device = text_config(self.model.config), self.model.device
        own = fill = getattr(config, "pad_token_id", None)
        if fill is None or fill < 0:
            fill = min(set(range(len(sequences) + 1)) - {int(ids[-1]) for ids in sequences})
        ids, mask = pad(sequences, device, fill=fill)
        segments = {"token_type_ids": pad(type_ids, device)[0]} if type_ids else {}
        config.pad_token_id = fill
        try:
            with showing(self.model, ids, sequences, images) as inputs:
                return self.model(**inputs, attention_mask=mask, **segments, **self.options).logits.float()
        finally:
            config.pad_token_id = own

    def _score(self, hidden: Tensor) -> Tensor:
        return self.model.score(hidden).float()

    def _last(self, ids: Ints) -> Ints:
        """Returns the position to score, as in training: transformers skips trailing pads, Open-Assistant does not."""
        config = self.model.config
        real = np.flatnonzero(ids != text_config(config).pad_token_id)
        return real[-1:] if len(real) and not hasattr(config, "pooling") else np.array([len(ids) - 1])


class Fp32Linear(nn.Linear):
    """Scores and values are differences of large numbers, so they are computed in fp32 whatever the weights are."""

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def shift_scores(model: PreTrainedModel, shift: float) -> None:
    """Adds `shift` to every score of a one-label classifier, in its weights wherever they can express it."""
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    norm = [module for module in text_body(model).modules() if "Norm" in type(module).__name__][-1]
    with torch.no_grad():
        if head.bias is not None:
            head.bias.add_(shift)
            return
        if can_pack(model.config) and isinstance(norm, nn.LayerNorm) and head.weight.dtype == torch.float32:
            # A layer norm's normalised values sum to 0, so `hidden @ (1 / gain)` is the same for every input.
            factor = shift / (norm.bias / norm.weight).sum()
            if factor.abs() * len(norm.weight) ** 0.5 < 4:  # else rounding errors would grow
                head.weight.add_(factor / norm.weight)
                return
    model.config.score_offset = getattr(model.config, "score_offset", 0.0) + shift
