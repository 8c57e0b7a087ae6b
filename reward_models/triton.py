"""A reward model or a reference model on an NVIDIA Triton server, over gRPC."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from reward_models.classifier import Renderer
from reward_models.contract import RewardContext, Sample
from rlhf.config.rewards.triton import TritonReward
from rlhf.errors import InputError, RunError, brief
from rlhf.models.forward.plain import pad
from rlhf.models.io.descriptions import load_tokenizer
from rlhf.models.language_model import prediction_of
from rlhf.models.layers.head import OwnLogits
from rlhf.models.prediction import Prediction
from rlhf.types import Ints, Tokens

_RETRY_SECONDS = (0.5, 2, 5)
_PREFLIGHT_SECONDS = 5
_TRANSIENT_ERRORS = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


class TritonModel:
    """The constructor checks the server, so that problems show during preflight."""

    def __init__(self, address: str, output: str, timeout: float) -> None:
        try:
            from tritonclient import grpc
        except ImportError:
            raise InputError("A Triton server needs its client. Run `pip install 'tritonclient[grpc]'`.") from None
        if not (parts := re.fullmatch(r"([^/]+:\d+)/([^/]+)", address)):
            raise InputError(f"The Triton address `{address}` should be written `host:port/model`.")
        self.address, self.name, self.output, self.timeout = address, parts[2], output, timeout
        self._grpc, self._client = grpc, grpc.InferenceServerClient(parts[1])
        try:
            config = self._client.get_model_config(self.name, client_timeout=_PREFLIGHT_SECONDS).config
        except grpc.InferenceServerException as error:
            raise InputError(
                f"Triton has no model ready at {address} ({brief(error)}). Start the server, and check that this is "
                "its gRPC port."
            ) from None
        inputs, outputs = ({tensor.name for tensor in side} for side in (config.input, config.output))
        if inputs != {"input_ids", "attention_mask"} or output not in outputs:
            raise InputError(
                f"The Triton model {address} must take input_ids and attention_mask and return {output}; it takes "
                f"{sorted(inputs)} and returns {sorted(outputs)}."
            )
        self.max_rows = max(1, config.max_batch_size)

    def rows(self, sequences: Sequence[Ints], fill: int = 0) -> Iterator[Any]:
        """Yields the output row of each sequence. Rows are padded on the right."""
        for start in range(0, len(sequences), self.max_rows):
            ids, mask = pad(sequences[start : start + self.max_rows], torch.device("cpu"), fill=fill)
            output = self._infer({"input_ids": ids.int().numpy(), "attention_mask": mask.int().numpy()})
            if len(output) != len(ids):
                raise RunError(f"The Triton model {self.address} returned {len(output)} rows for {len(ids)}.")
            yield from output

    def _infer(self, arrays: dict[str, Ints]) -> Any:
        inputs = [
            self._grpc.InferInput(name, array.shape, "INT32").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        waits = list(_RETRY_SECONDS)
        while True:
            try:
                limit = self.timeout / (len(_RETRY_SECONDS) + 2)
                return self._client.infer(self.name, inputs, client_timeout=limit).as_numpy(self.output)
            except self._grpc.InferenceServerException as error:
                if not waits or not any(fault in str(error.status()) for fault in _TRANSIENT_ERRORS):
                    raise RunError(
                        f"The Triton server {self.address} failed ({brief(error)}). Check that it is running."
                    ) from None
                time.sleep(waits.pop(0))


class TritonScorer:
    def __init__(self, spec: TritonReward, context: RewardContext) -> None:
        self.server = TritonModel(spec.triton, "rewards", spec.timeout)
        tokenizer = load_tokenizer(spec.tokenizer) if spec.tokenizer else context.chat.tokenizer
        self.render, self.fill = Renderer(tokenizer, spec, tokenizer.model_max_length), tokenizer.pad_token_id or 0

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        return list(map(self._score, self.server.rows([self.render(sample).ids for sample in samples], self.fill)))

    def _score(self, row: Any) -> float:
        if np.size(row) != 1:
            raise RunError(f"The Triton model {self.server.address} returned {np.size(row)} rewards for one sample.")
        return float(np.ravel(row)[0])


class TritonReference:
    def __init__(self, address: str, vocabulary: int, device: torch.device, timeout: float) -> None:
        self.server, self.device = TritonModel(address, "logits", timeout), device
        try:
            width = next(self.server.rows([np.array([0, vocabulary - 1])])).shape[-1]
        except RunError as error:
            raise InputError(f"{error} Does it serve the policy's starting model, with all its tokens?") from None
        if not vocabulary <= width <= 1.1 * vocabulary + 128:
            raise InputError(
                f"The reference at {address} has {width} tokens and the policy {vocabulary}. Serve the policy's "
                "starting model."
            )

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        outputs = self.server.rows([tokens.ids for tokens in batch])
        rows = [row[tokens.targets - 1] for row, tokens in zip(outputs, batch, strict=True)]
        logits = torch.from_numpy(np.concatenate(rows)).to(self.device)
        return prediction_of(batch, logits, logits, OwnLogits(logits.shape[1]))
