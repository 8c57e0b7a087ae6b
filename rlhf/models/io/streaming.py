"""Streams a model's weights one tensor at a time, under their on-disk names."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

Named = tuple[str, Tensor]
Gather = Callable[[Tensor], Tensor]  # gathers a sharded parameter; every rank must call it in the same order

_FILE_BYTES = 1 << 30


def merged_weights(model: PreTrainedModel, gather: Gather = Tensor.detach, untied: bool = False) -> Iterator[Named]:
    """Yields the weights with LoRA merged in. A tied weight comes once, or under each of its names if `untied`."""
    adapted, kept = adapted_layers(model), set(map(_unwrapped, model.state_dict(keep_vars=True)))
    for name, tensor in (*model.named_parameters(remove_duplicate=not untied), *model.named_buffers()):
        if "lora_" in name or (name := _unwrapped(name)) not in kept:
            continue
        weight = gather(tensor) if isinstance(tensor, nn.Parameter) else tensor
        if layer := adapted.get(name):
            weight = weight.float() + layer.scaling["default"] * _lora_delta(layer, gather)
        yield from revert_weight_conversion(model, {name: weight}).items()


def adapter_weights(model: PreTrainedModel, gather: Gather = Tensor.detach) -> Iterator[Named]:
    """Yields the LoRA weights in peft's layout. Modules have their on-disk names, which a server has loaded."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            named = {name.replace(".default", ""): gather(parameter)}
            for stored, weight in revert_weight_conversion(model, named).items():
                yield f"base_model.model.{stored}", weight


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """Returns peft's layers, keyed by the name of the weight that each adapts."""
    return {
        _unwrapped(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): layer
        for name, layer in model.named_modules()
        if "default" in getattr(layer, "lora_A", ()) or "default" in getattr(layer, "lora_embedding_A", ())
    }


def is_stacked(layer: Any) -> bool:
    """Whether peft's layer adapts the weights of all experts at once."""
    return getattr(layer, "num_experts", 1) > 1


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def _lora_delta(layer: Any, gather: Gather) -> Tensor:
    if "default" not in layer.lora_A:
        b, a = (gather(factor["default"]).float() for factor in (layer.lora_embedding_B, layer.lora_embedding_A))
        return (b @ a).t()
    a, b = (gather(factor["default"].weight).float() for factor in (layer.lora_A, layer.lora_B))
    if not is_stacked(layer):
        return (b @ a).t() if getattr(layer, "fan_in_fan_out", False) else b @ a
    added = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1) @ a.unflatten(0, (layer.num_experts, -1))
    return added.mT if getattr(layer.get_base_layer(), "is_transposed", False) else added


def write_weights(weights: Iterable[Named], folder: Path, dtype: torch.dtype) -> None:
    """Writes safetensors shards that transformers can load. At most one shard is in memory at a time."""
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / _file_name(len(files) + 1, 0), {"format": "pt"})
        files.append(list(pending))
        pending.clear()

    for name, tensor in weights:
        if sum(waiting.nbytes for waiting in pending.values()) >= _FILE_BYTES:
            flush()
        pending[name] = tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True).contiguous()
        total += pending[name].nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        final = (folder / _file_name(number, 0)).rename(folder / _file_name(number, len(files)))
        places |= dict.fromkeys(names, final.name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _file_name(number: int, count: int) -> str:
    return "model.safetensors" if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"
