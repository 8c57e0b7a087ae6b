"""Loads weights, once, and makes them fit the tokenizer."""

import copy
import functools
import hashlib
import logging
from typing import Any

import torch
import transformers
from torch import nn

from rlhf.errors import InputError, brief
from rlhf.models.descriptions import Description, optional_file
from rlhf.models.kernels import use_kernels
from rlhf.models.language_model import LanguageModel
from rlhf.models.packed import PackedModel
from rlhf.models.packing import can_pack
from rlhf.models.plain import PlainModel
from rlhf.models.precision import Precision
from rlhf.models.scalar import Fp32Linear, ScalarModel
from rlhf.models.seq2seq import Seq2SeqModel

log = logging.getLogger(__name__)


def load_language_model(description: Description, dtype: Any = torch.float32, random_init: bool = False) -> Any:
    seq2seq = description.config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return _load(kind, description, description.config, dtype, random_init)


def load_classifier(
    description: Description, dtype: Any = torch.float32, new_head: bool = False, random_init: bool = False
) -> Any:
    """With `new_head`, a model that has no scoring head gets a fresh one. Without, it is refused."""
    config = copy.deepcopy(description.config)
    if new_head:
        config.num_labels = 1
    kind = _open_assistant_class() if hasattr(config, "pooling") else transformers.AutoModelForSequenceClassification
    model = _load(kind, description, config, dtype, random_init, new_head)
    if isinstance(getattr(model, "score", None), nn.Linear):
        model.score.__class__ = Fp32Linear
    return model


def as_language_model(model: Any, precision: Precision) -> LanguageModel:
    use_kernels(model, precision.dtype, precision.weight_dtype)
    if model.config.is_encoder_decoder:
        return Seq2SeqModel(model)
    return PackedModel(model, precision.dtype) if can_pack(model.config) else PlainModel(model)


def as_scalar_model(model: Any, precision: Precision) -> ScalarModel:
    use_kernels(model, precision.dtype, precision.weight_dtype)
    return ScalarModel(model)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers alone: rotary frequencies in 16 bits would shift every position."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def _load(
    kind: Any, description: Description, config: Any, dtype: Any, random_init: bool, new_head: bool = False
) -> Any:
    config = copy.deepcopy(config)
    if random_init:
        model = kind.from_config(config, dtype=torch.float32)
        model.fingerprint = "random"
    else:
        try:
            model, report = kind.from_pretrained(
                description.base, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"The weights of `{description.base}` did not load ({brief(error)}).") from None
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        fresh = {name for name in absent if not name.startswith(f"{model.base_model_prefix}.") or "pooler" in name}
        if missing := sorted(absent - fresh if new_head else absent):
            raise InputError(
                f"`{description.base}` lacks weights that a {type(model).__name__} needs ({', '.join(missing[:3])}), "
                "so they would be random. Name a model of that kind; `rlhf rm` trains a reward model."
            )
        for name in fresh & {"score.weight"}:
            nn.init.zeros_(model.get_parameter(name))  # Pythia's hidden states would make random scores huge
        model.fingerprint = _fingerprint(model, absent)
    _fit_vocabulary(model, description)
    if description.is_adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, description.name).merge_and_unload()
        model.requires_grad_(True)
        model.fingerprint += _file_fingerprint(description.name)
    # Evaluation mode throughout: dropout would make the trainer disagree with the sampler.
    return model.eval()


def _file_fingerprint(adapter: str) -> str:
    """Of an adapter's file, since its merged weights would differ between machines in the last bit."""
    files = (optional_file(adapter, f"adapter_model.{suffix}") for suffix in ("safetensors", "bin"))
    with open(next(filter(None, files)), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _fingerprint(model: nn.Module, fresh: set[str]) -> str:
    """Tells a resumed run whether it starts from the same weights, from a sample of each."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if name not in fresh:
            sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 251)]
            digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


@torch.no_grad()
def _fit_vocabulary(model: Any, description: Description) -> None:
    """New tokens start at the mean of the older ones, which leaves the model's predictions almost as they were."""
    first, end = description.known_tokens, len(description.tokenizer)
    model.token_count = end
    if end > description.config.vocab_size:
        model.resize_token_embeddings(end, mean_resizing=False)
    if first >= end:
        return
    log.info("%d tokens are new to %s.", end - first, description.base)
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings()
    for weight in [] if outputs is None else outputs.parameters():
        weight[first:end] = weight[:first].float().mean(0)
    # A little noise tells the new tokens apart as inputs.
    noise = torch.randn(end - first, inputs.shape[1], generator=torch.Generator().manual_seed(first))
    inputs[first:end] = inputs[:first].float().mean(0) + noise * 0.1 * inputs[:first].float().std(0)


@functools.cache
def _open_assistant_class() -> Any:
    """Open-Assistant's reward model is a GPT-NeoX classifier whose head is called `out_proj` and has a bias."""

    class GPTNeoXRewardModel(transformers.GPTNeoXPreTrainedModel):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.gpt_neox = transformers.GPTNeoXModel(config)
            self.out_proj = Fp32Linear(config.hidden_size, 1)
            self.post_init()

        @property
        def score(self) -> nn.Linear:
            return self.out_proj

    return GPTNeoXRewardModel
