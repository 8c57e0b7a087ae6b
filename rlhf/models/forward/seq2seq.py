"""Encoder-decoder models, such as T5 and BART. The encoder reads the tokens before the first target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from rlhf.models.forward.plain import PlainDecoder, PlainModel, pad, select
from rlhf.models.language_model import Decoder, prediction_of
from rlhf.models.prediction import Prediction
from rlhf.types import Images, Tokens


class Seq2SeqModel(PlainModel):
    def read(self, batch: Sequence[Tokens]) -> Prediction:
        ids, mask = pad([tokens.ids[: tokens.targets[0]] for tokens in batch], self.device)
        start = self.model.config.decoder_start_token_id
        shifted, _ = pad([[start, *tokens.ids[tokens.targets[:-1]]] for tokens in batch], self.device)
        output = self.model(
            input_ids=ids, attention_mask=mask, decoder_input_ids=shifted, use_cache=False, output_hidden_states=True
        )
        positions = [np.arange(len(tokens.targets)) for tokens in batch]
        hidden, logits = select(output.decoder_hidden_states[-1], positions), select(output.logits, positions)
        return prediction_of(batch, hidden, logits, self.head)

    def decoder(self, rows: int, max_tokens: int) -> Decoder:
        return Seq2SeqDecoder(self, rows)


class Seq2SeqDecoder(PlainDecoder):
    def add(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> None:
        super().add(prompts)
        ids, self.mask = pad(prompts, self.model.device)
        self.encoded = self.model.get_encoder()(input_ids=ids, attention_mask=self.mask)

    def run(self, options: dict[str, Any]) -> tuple[Tensor, Tensor, ModelOutput]:
        first = torch.full_like(self.ids[:, -1:], self.model.config.decoder_start_token_id)
        ids = first if self.cache is None else self.ids
        inputs = {"encoder_outputs": self.encoded, "attention_mask": self.mask, "decoder_input_ids": ids}
        output = self.model(**inputs, output_hidden_states=True, **options)
        return output.decoder_hidden_states[-1], output.logits, output
