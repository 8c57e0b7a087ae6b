"""Sends weights from GPU to GPU with vLLM's own sender, so the trainer needs vLLM installed too."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from urllib.parse import urlsplit

import torch
from transformers import PreTrainedModel

from rlhf.errors import brief
from rlhf.models.io.streaming import Gather, Named
from rlhf.rollout.calls import run_to_end
from rlhf.rollout.served.client import Client, Fault
from rlhf.rollout.served.weights import served_weights
from rlhf.types import Json
from rlhf.world import World


class NcclTransfer:
    """Sends the weights as soon as they are published, to one server at a time."""

    adapter = None

    def __init__(self, clients: list[Client], dtype: torch.dtype, world: World) -> None:
        self.clients, self.dtype, self.world = clients, dtype, world
        self._senders: dict[Client, Json] = {}
        self._errors: dict[Client, str] = {}
        self._stream: Iterator[Named] = iter(())
        self._declared: list[tuple[str, torch.dtype, tuple[int, ...]]] = []

    def publish(self, model: PreTrainedModel, gather: Gather, tag: str, oldest_needed: str | None) -> None:
        self._declared = self._declared or [
            (name, self.dtype if tensor.is_floating_point() else tensor.dtype, tuple(tensor.shape))
            for name, tensor in served_weights(model, gather)
        ]
        for client in self.clients:
            self._stream = served_weights(model, gather)
            self._errors[client] = self.world.on_main_while(partial(self._send, client, tag), self._stream)

    async def deliver(self, client: Client, tag: str) -> None:
        if self._errors[client] or await client.tag() not in (tag, f"{tag} unchecked"):
            raise Fault(self._errors[client] or "it has lost its weights, which come again with the next update")

    def close(self) -> None:
        for client in list(self._senders):
            self._disconnect(client)

    def _send(self, client: Client, tag: str) -> str:
        """Returns an error message, or an empty string on success."""
        try:
            if client not in self._senders or not str(run_to_end(client.tag())).startswith(tag.partition("-")[0]):
                self._disconnect(client)
                self._senders[client] = self._connect(client)
            self._senders[client].send_weights()
            run_to_end(client.set_tag(f"{tag} unchecked"))
        except (Fault, OSError, RuntimeError) as error:
            self._disconnect(client)
            return f"the transfer of the weights failed ({brief(error)})"
        return ""

    def _disconnect(self, client: Client) -> None:
        with suppress(RuntimeError):  # its server may be gone
            if sender := self._senders.pop(client, None):
                sender.shutdown()

    def _connect(self, client: Client) -> Json:
        from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        transfer = self

        class Source(WeightSource):
            @cached_property
            def metadata(self) -> list[ParamMeta]:
                return [ParamMeta(*each) for each in transfer._declared]

            def iter_full(self) -> Iterator[Named]:
                for (name, tensor), (_, dtype, _) in zip(transfer._stream, transfer._declared, strict=True):
                    yield name, tensor.to(transfer.world.device, dtype)

        address = urlsplit(client.address)
        with socket.create_connection((address.hostname, address.port or 80), 10) as route:
            host, family = route.getsockname()[0], route.family  # the address at which this server can reach us
        with socket.create_server((host, 0), family=family) as listener:
            port = listener.getsockname()[1]
        ranks = 1 + run_to_end(client.ask("/get_world_size"))["world_size"]
        return NCCLTrainerWeightTransferEngine.trainer_init(
            NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=ranks, rank=0),
            client=HTTPVLLMWeightSyncClient(client.address, client.timeout),
            source=Source(),
        )
