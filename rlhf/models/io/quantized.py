"""Checkpoints that were released quantized. They load as the ordinary weights that their numbers stand for."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.errors import InputError
from rlhf.models.layers.quantization import bitsandbytes, can_quantize
from rlhf.models.structure import text_config

_READABLE = {"mxfp4": "MXFP4", "fp8": "FP8", "bitsandbytes": "bitsandbytes"}


def stored_method(config: PreTrainedConfig) -> str | None:
    settings = _settings(config)
    return settings.get("quant_method", "bitsandbytes") if settings else None


def check_readable(name: str, config: PreTrainedConfig) -> None:
    if (method := stored_method(config)) and method not in _READABLE:
        raise InputError(
            f"{name} is already quantized ({method}), and only {', '.join(_READABLE.values())} checkpoints can be "
            "trained. Name the model that it was made from. To keep that small, set `model.quantize: 4bit` with "
            "`model.lora`."
        )
    if method == "bitsandbytes" and not can_quantize():
        raise InputError(f"Reading {name} needs bitsandbytes (pip install 'rlhf-toolkit[quantize]').")


def load_dequantized(
    load: Callable[..., tuple[PreTrainedModel, Any]],
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    **options: bool,
) -> tuple[PreTrainedModel, Any]:
    """`load` is a `from_pretrained` with its path. `config` is changed."""
    settings, exact = _settings(config), torch.bfloat16 if dtype == "auto" else dtype
    if stored_method(config) != "bitsandbytes":
        config.quantization_config = text_config(config).quantization_config = settings | {"dequantize": True}
        model, report = load(config=config, dtype=exact, **options)
    else:
        bitsandbytes()
        model, report = load(config=config, dtype=exact, device_map="cpu", **options)
        model = model.dequantize().requires_grad_(True)
        model.is_loaded_in_4bit = model.is_loaded_in_8bit = False  # peft reads these
    for weight in model.parameters():  # transformers leaves some in their stored dtype
        weight.data = weight.data.to(exact)
    forget_quantization(model.config)
    model._weight_conversions = None  # or saving would try to quantize the weights again
    return model, report


def forget_quantization(config: PreTrainedConfig) -> None:
    for part in (config, text_config(config)):
        vars(part).pop("quantization_config", None)


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(text_config(config), "quantization_config", None)
    return dict(found or {})
