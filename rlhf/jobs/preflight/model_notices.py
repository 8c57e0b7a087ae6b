"""Tells the user when a model will run in a slower or a different way than they may expect."""

import logging

from rlhf.backends.base import Backend
from rlhf.config.schema import Config
from rlhf.models.io.descriptions import Description
from rlhf.models.io.quantized import stored_method
from rlhf.models.layers.layout import can_pack
from rlhf.models.structure import has_experts, state_bytes
from rlhf.training.model_size import Size

log = logging.getLogger(__name__)


def report(config: Config, description: Description, size: Size, backend: Backend, samples: bool) -> None:
    name, model = description.name, description.config
    if method := stored_method(model):
        smaller = "" if config.model.quantize else " With `model.lora`, `model.quantize: 4bit` keeps them small."
        log.info("%s is stored as %s, so its weights are dequantized as they load.%s", name, method, smaller)
    if not can_pack(model):
        costs = ["batches are padded", "a shared prompt is computed for each response"]
        costs += ["decoding waits for each batch's longest response"] * samples
        costs += ["it has no paged cache or CUDA graphs"] * (samples and backend.is_gpu)
        costs += ["the sampler's routing is not replayed"] * (samples and size.experts > 0)
        costs += ["all of a batch's logits are held at once"] * (size.vocabulary > 0 and not size.fuses_head)
        if (kept := 1 - size.shrinkable / size.blocks) > 0.05 and (config.model.quantize or backend.is_gpu):
            costs.append(f"{kept:.0%} of its blocks' weights cannot be stored in fewer bits")
        log.warning(
            "%s (%s) runs on the plain path, which can take several times as long: %s. See docs/models.md.",
            *(name, model.model_type, ", ".join(costs)),
        )
        return
    if state_bytes(model) and backend.is_gpu and "linear_attention" not in backend.paths:
        log.warning(
            "The linear attention of %s runs in plain PyTorch, which is slower and takes more memory. On an Ampere GPU "
            "or later, install its kernels: pip install 'rlhf-toolkit[linear-attention]'.",
            name,
        )
    if has_experts(model) and samples and config.rl.replay_routing and config.sampling.server:
        log.info(
            "The server's choice of experts is not read. Instead the trainer replays the routing of its own first "
            "pass over each rollout, and the importance weights correct for the server's."
        )
