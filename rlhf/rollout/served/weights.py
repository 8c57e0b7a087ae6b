"""The ways in which weights reach a server: a shared folder, a LoRA adapter in one, or vLLM's GPU-to-GPU transfer."""

import json
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel

from rlhf.config.schema import Lora
from rlhf.errors import RunError, brief
from rlhf.models.streaming import Named, Whole, adapter_weights, merged_weights, write_weights
from rlhf.rollout.calls import run_to_end
from rlhf.rollout.served.client import Client, Fault
from rlhf.types import Json
from rlhf.world import World

ADAPTER = "rlhf-policy"

Scratch = Callable[[str], AbstractContextManager[Path]]  # lends an empty folder for the weights with this tag


class FolderTransfer:
    """`publish` runs on every rank, and `deliver` on whichever finds a server without those weights."""

    adapter: str | None = None  # the name under which the server then samples

    def __init__(self, scratch: Scratch, dtype: torch.dtype, world: World) -> None:
        self.scratch, self.dtype, self.world = scratch, dtype, world
        self._folders: dict[str, tuple[Path, ExitStack]] = {}

    def publish(self, model: PreTrainedModel, whole: Whole, tag: str, oldest_needed: str | None) -> None:
        while oldest_needed in self._folders and (oldest := next(iter(self._folders))) != oldest_needed:
            self._folders.pop(oldest)[1].close()
        stack, weights = ExitStack(), self._weights(model, whole)
        folder = self.world.on_main(lambda: stack.enter_context(self.scratch(tag)).absolute())
        self._folders[tag] = folder, stack

        def write() -> None:
            try:
                self._write(weights, folder)
                for path in (folder, *folder.iterdir()):  # the server may be another user's
                    path.chmod(path.stat().st_mode | (0o055 if path.is_dir() else 0o044))
            except (OSError, SafetensorError) as error:
                raise RunError(f"The server's weights could not be written to {folder} ({brief(error)}).") from None

        self.world.on_main_while(write, weights)

    async def deliver(self, client: Client, tag: str) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folders[tag][0])}}
        await client.ask("/collective_rpc", request)

    def close(self) -> None:
        while self._folders:
            self._folders.popitem()[1][1].close()

    def _weights(self, model: PreTrainedModel, whole: Whole) -> Iterator[Named]:
        return merged_weights(model, whole, untied=True)

    def _write(self, weights: Iterator[Named], folder: Path) -> None:
        write_weights(weights, folder, self.dtype)


class LoraTransfer(FolderTransfer):
    adapter = ADAPTER

    def __init__(self, lora: Lora, scratch: Scratch, world: World) -> None:
        super().__init__(scratch, torch.float32, world)
        self.lora = lora

    async def deliver(self, client: Client, tag: str) -> None:
        request = {"lora_name": ADAPTER, "lora_path": str(self._folders[tag][0]), "load_inplace": True}
        await client.ask("/v1/load_lora_adapter", request)

    def _weights(self, model: PreTrainedModel, whole: Whole) -> Iterator[Named]:
        return adapter_weights(model, whole)

    def _write(self, weights: Iterator[Named], folder: Path) -> None:
        tensors = {name: tensor.to("cpu", self.dtype).contiguous() for name, tensor in weights}
        targets = sorted({name.split(".")[-3] for name in tensors})
        settings = {"peft_type": "LORA", "r": self.lora.r, "lora_alpha": self.lora.alpha, "target_modules": targets}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"bias": "none"}), encoding="utf-8")


class NcclTransfer:
    """By vLLM's own sender, which the trainer must have too. The weights go at once, to one server at a time."""

    adapter = None

    def __init__(self, clients: list[Client], dtype: torch.dtype, world: World) -> None:
        self.clients, self.dtype, self.world = clients, dtype, world
        self._senders: dict[Client, Json] = {}
        self._missed: dict[Client, str] = {}
        self._stream: Iterator[Named] = iter(())
        self._shapes: list[tuple[str, tuple[int, ...]]] = []

    def publish(self, model: PreTrainedModel, whole: Whole, tag: str, oldest_needed: str | None) -> None:
        self._shapes = self._shapes or [
            (name, tuple(tensor.shape)) for name, tensor in merged_weights(model, whole, untied=True)
        ]
        for client in self.clients:
            self._stream = merged_weights(model, whole, untied=True)
            self._missed[client] = self.world.on_main_while(partial(self._send, client, tag), self._stream)

    async def deliver(self, client: Client, tag: str) -> None:
        if self._missed[client] or await client.tag() not in (tag, f"{tag} unchecked"):
            raise Fault(self._missed[client] or "it has lost its weights, which come again with the next update")

    def close(self) -> None:
        for sender in self._senders.values():
            sender.shutdown()
        self._senders.clear()

    def metadata(self) -> list[Json]:
        """With `__iter__`, this makes it one of vLLM's sources of weights."""
        from vllm.distributed.weight_transfer.base import ParamMeta

        return [ParamMeta(name, self.dtype, shape) for name, shape in self._shapes]

    def __iter__(self) -> Iterator[Named]:
        return ((name, tensor.to(self.world.device, self.dtype)) for name, tensor in self._stream)

    def _send(self, client: Client, tag: str) -> str:
        """Returns what went wrong, if anything did."""
        try:
            if client not in self._senders or not str(run_to_end(client.tag())).startswith(tag.partition("-")[0]):
                self._senders[client] = self._connect(client)
            self._senders[client].send_weights()
            run_to_end(client.set_tag(f"{tag} unchecked"))
        except (Fault, OSError, RuntimeError) as error:
            self._senders.pop(client, None)
            return f"the transfer of the weights failed ({brief(error)})"
        return ""

    def _connect(self, client: Client) -> Json:
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        address = urlsplit(client.address)
        with socket.create_connection((address.hostname, address.port or 80), 10) as route:
            host, family = route.getsockname()[0], route.family  # as this server can reach us
        with socket.create_server((host, 0), family=family) as listener:
            port = listener.getsockname()[1]
        ranks = 1 + run_to_end(client.ask("/get_world_size"))["world_size"]
        return NCCLTrainerWeightTransferEngine.trainer_init(
            NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=ranks, rank=0),
            client=HTTPVLLMWeightSyncClient(client.address, client.timeout),
            source=self,
        )


Transfer = FolderTransfer | NcclTransfer
