"""Sends weights to a server through a shared folder, either in full or as a LoRA adapter."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.config.lora import Lora
from rlhf.errors import explain_file_errors
from rlhf.models.io.streaming import (
    Gather,
    Named,
    adapted_layers,
    adapter_weights,
    is_stacked,
    merged_weights,
    write_weights,
)
from rlhf.rollout.served.client import Client
from rlhf.world import World

Scratch = Callable[[str], AbstractContextManager[Path]]  # provides a temporary folder for the weights with this tag


def has_own_head(config: PreTrainedConfig) -> bool:
    """False for families where vLLM always ties the head to the embedding, and rejects or drops a head weight."""
    return not config.model_type.startswith(("gemma2", "gemma3n", "cohere", "lfm2"))


def served_weights(model: PreTrainedModel, gather: Gather) -> Iterator[Named]:
    return merged_weights(model, gather, untied=has_own_head(model.config))


@dataclass(frozen=True)
class AdapterLayout:
    highest_rank: int
    expert_ranks: dict[str, int]  # by the name of the stacked parameter
    has_one_scale: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "AdapterLayout":
        layers = adapted_layers(model)
        experts = {name.rpartition(".")[2]: layer.r["default"] for name, layer in layers.items() if is_stacked(layer)}
        scales = {round(layer.scaling["default"], 12) for layer in layers.values()}
        return cls(max(layer.r["default"] for layer in layers.values()), experts, len(scales) == 1)

    @property
    def suits_vllm(self) -> bool:
        """vLLM scales all layers alike, and takes adapters on both of the experts' projections, or on neither."""
        return self.has_one_scale and set(self.expert_ranks) in (set(), {"gate_up_proj", "down_proj"})


class FolderTransfer:
    """`publish` runs on every rank, and `deliver` on whichever rank finds a server without those weights."""

    adapter: str | None = None  # the name under which the server then samples

    def __init__(self, scratch: Scratch, dtype: torch.dtype, world: World) -> None:
        self.scratch, self.dtype, self.world = scratch, dtype, world
        self._folders: dict[str, tuple[Path, ExitStack]] = {}

    def publish(self, model: PreTrainedModel, gather: Gather, tag: str, oldest_needed: str | None) -> None:
        while oldest_needed in self._folders and (oldest := next(iter(self._folders))) != oldest_needed:
            self._folders.pop(oldest)[1].close()
        stack, weights = ExitStack(), (adapter_weights if self.adapter else served_weights)(model, gather)
        folder = self.world.on_main(lambda: stack.enter_context(self.scratch(tag)).absolute())
        self._folders[tag] = folder, stack

        @explain_file_errors(f"The server's weights could not be written to {folder}")
        def write() -> None:
            self._write(weights, folder)
            for path in (folder, *folder.iterdir()):  # the server may run as another user
                path.chmod(path.stat().st_mode | (0o055 if path.is_dir() else 0o044))

        self.world.on_main_while(write, weights)

    async def deliver(self, client: Client, tag: str) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folders[tag][0])}}
        await client.ask("/collective_rpc", request)

    def close(self) -> None:
        while self._folders:
            self._folders.popitem()[1][1].close()

    def _write(self, weights: Iterator[Named], folder: Path) -> None:
        write_weights(weights, folder, self.dtype)


class LoraTransfer(FolderTransfer):
    adapter = "rlhf-policy"

    def __init__(self, lora: Lora, layout: AdapterLayout, scratch: Scratch, world: World) -> None:
        super().__init__(scratch, torch.float32, world)
        self.lora, self.layout = lora, layout

    async def deliver(self, client: Client, tag: str) -> None:
        request = {"lora_name": self.adapter, "lora_path": str(self._folders[tag][0]), "load_inplace": True}
        await client.ask("/v1/load_lora_adapter", request | {"is_3d_lora_weight": bool(self.layout.expert_ranks)})

    def _write(self, weights: Iterator[Named], folder: Path) -> None:
        tensors = {name: tensor.to("cpu", self.dtype).contiguous() for name, tensor in weights}
        targets = sorted({name.replace(".base_layer", "").split(".")[-3] for name in tensors})
        alpha = self.lora.alpha * (self.lora.r**0.5 if self.lora.use_rslora else 1)
        settings = {"peft_type": "LORA", "r": self.lora.r, "lora_alpha": alpha, "target_modules": targets}
        # peft doubles the rank and the alpha of a gate and up projection that are fused.
        if ranks := {f"experts.{name}": r for name, r in self.layout.expert_ranks.items() if r != self.lora.r}:
            alphas = {name: alpha * rank / self.lora.r for name, rank in ranks.items()}
            settings |= {"rank_pattern": ranks, "alpha_pattern": alphas}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"bias": "none"}), encoding="utf-8")
