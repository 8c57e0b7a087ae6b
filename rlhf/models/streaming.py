"""A model's weights under the names that its files have, one tensor at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

Named = tuple[str, Tensor]
Whole = Callable[[Tensor], Tensor]  # gathers a parameter that the ranks share out; they all call it in step

_FILE_BYTES = 1 << 30


def merged_weights(model: PreTrainedModel, whole: Whole = Tensor.detach, untied: bool = False) -> Iterator[Named]:
    """With LoRA's additions. A tied weight comes once, or if `untied` under each of its names."""
    adapted = {
        f"{name}.weight": layer for name, layer in model.named_modules() if "default" in getattr(layer, "lora_A", ())
    }
    kept = {name.replace(".base_layer.", ".") for name in model.state_dict(keep_vars=True)}
    for name, tensor in (*model.named_parameters(remove_duplicate=not untied), *model.named_buffers()):
        if "lora_" in name or (name := name.replace(".base_layer.", ".")) not in kept:
            continue
        weight = whole(tensor) if isinstance(tensor, nn.Parameter) else tensor
        if layer := adapted.get(name):
            added = whole(layer.lora_B["default"].weight).float() @ whole(layer.lora_A["default"].weight).float()
            weight = weight.float() + layer.scaling["default"] * (added.t() if layer.fan_in_fan_out else added)
        yield from revert_weight_conversion(model, {name: weight}).items()


def adapter_weights(model: PreTrainedModel, whole: Whole = Tensor.detach) -> Iterator[Named]:
    """As peft saves them."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            yield f"base_model.model.{name.replace('.default', '')}", whole(parameter)


def write_weights(weights: Iterable[Named], folder: Path, dtype: torch.dtype) -> None:
    """As transformers reads them. At most a file's worth is in memory."""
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
