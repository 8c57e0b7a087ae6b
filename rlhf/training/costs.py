"""What a run needs and achieves, worked out from the model's config alone: memory, disk and FLOP/s."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import transformers

from rlhf.algorithms.base import Term
from rlhf.config.schema import Config, Model
from rlhf.models.descriptions import buildable, output_width, text_config
from rlhf.models.families import family_of
from rlhf.models.head import CHUNK_LOGITS
from rlhf.models.layout import can_pack
from rlhf.models.linear import MOST_PREPACKED_BYTES
from rlhf.models.precision import Precision
from rlhf.models.tuning import layer_stacks, text_body
from rlhf.types import Metrics

GIB = 2**30
_PYTHON_BYTES = 0.55 * GIB  # the interpreter and the libraries
_CUDA_BYTES = 1.0 * GIB  # the context and NCCL's buffers
_ACTIVATIONS = 24  # hidden-size vectors that a layer keeps for each token


@dataclass(frozen=True)
class Size:
    """Parameter counts and dimensions."""

    total: int
    trainable: int
    blocks: int
    layers: int
    width: int
    heads: int
    kv_width: int
    vocabulary: int  # 0 for a classifier, which has no output head
    packs: bool  # and fuses its head
    head: int
    active: int  # of `blocks`, those that one token uses: a mixture picks a few of its experts

    @classmethod
    def of(cls, config: transformers.PreTrainedConfig, settings: Model, has_head: bool = True) -> Self:
        with torch.device("meta"):
            whole = transformers.AutoModel.from_config(buildable(config))
        body, text = text_body(whole), text_config(config)
        stacks = layer_stacks(body)
        weights = [named for stack in stacks for named in stack.named_parameters()]
        layers, blocks = sum(map(len, stacks)), sum(p.numel() for _, p in weights)
        experts = [p for name, p in weights if ".experts." in name and p.dim() == 3]  # stacked along the first axis
        idle = sum(p[getattr(text, "num_experts_per_tok", len(p)) :].numel() for p in experts)
        width, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        vocabulary = text.vocab_size * has_head
        head = vocabulary * output_width(config)
        untied = 0 if getattr(config, "tie_word_embeddings", False) else head
        total, trainable = (sum(p.numel() for p in part.parameters()) + untied for part in (whole, body))
        top = settings.top_layers(layers)
        if settings.lora:
            trainable = 16 * settings.lora.r * width * (top or layers)
        elif top is not None:
            trainable = blocks * top // layers + head
        kv_width = (getattr(text, "num_key_value_heads", None) or heads) * (
            getattr(text, "head_dim", None) or width // heads
        )
        packs = can_pack(config) and not family_of(config).logit_cap(text)
        return cls(total, trainable, blocks, layers, width, heads, kv_width, vocabulary, packs, head, blocks - idle)

    def throughput(self, terms: list[Term], seconds: float, extra_passes: float) -> Metrics:
        """FLOPs are those of the weights' products: forward, backward, and `extra_passes` more forward passes.

        They are the model's, as is usual, so work that the fast path skips counts as done.
        """
        tokens = sum(len(example) for term in terms for example in term.examples)
        targets = sum(term.count if term.targets is None else term.targets for term in terms)
        per_pass = 2 * (self.active * tokens + self.head * targets)
        return {
            "throughput/samples_per_second": sum(len(term.examples) for term in terms) / seconds,
            "throughput/tokens_per_second": tokens / seconds,
            "throughput/tflops": per_pass * (2 + self.trainable / self.total + extra_passes) / seconds / 1e12,
        }


@dataclass(frozen=True)
class Setup:
    ranks: int
    on_gpu: bool
    precision: Precision
    zero_stage: int = 0
    offloads_optimizer: bool = False


@dataclass
class Estimate:
    """Bytes for one rank. Without a GPU the device is the host too."""

    resident: dict[str, float]  # on the device throughout
    phases: dict[str, float]  # on the device, one at a time
    host: dict[str, float]

    @property
    def device_peak(self) -> float:
        return sum(self.resident.values()) + max(self.phases.values())

    @property
    def host_total(self) -> float:
        return sum(self.host.values())

    def describe(self, on_gpu: bool) -> str:
        phase = max(self.phases, key=lambda name: self.phases[name])
        device = self.resident | {phase: self.phases[phase]}
        if not on_gpu:
            return f"Estimated memory per rank: {_listed(device | self.host)}."
        return f"Estimated memory per rank: GPU {_listed(device)}; host {_listed(self.host)}."


def estimate_memory(
    config: Config,
    size: Size,
    setup: Setup,
    tokens: int,
    *,
    samples: bool,
    frozen: Sequence[float] = (),
    critic: int = 0,
) -> Estimate:
    """`tokens` is the longest sequence, `frozen` the bytes of each reward model, `critic` a separate one's size."""
    memory, ranks, stage = config.memory, setup.ranks, setup.zero_stage
    number = 2 if setup.precision.half_weights else 4
    trainable = size.trainable + critic
    head = size.head
    # 16-bit products read a cast copy of the blocks and a centred copy of the head.
    copies = 0 if setup.precision.name in ("fp32", "int16") else 2 * (head + size.blocks * (number == 4))
    resident = {"weights": number * (size.total + critic) / (ranks if stage == 3 else 1) + copies}
    host = {"runtime": _PYTHON_BYTES + _CUDA_BYTES * setup.on_gpu}
    if setup.on_gpu:
        resident["CUDA"] = _CUDA_BYTES

    if setup.offloads_optimizer:
        host["optimizer"] = (16 + number) * trainable / ranks  # master weights, gradients, two moments, a buffer
        gradients = number * (head + size.blocks / size.layers + 2**26) if stage > 1 else number * trainable
    else:
        resident["optimizer"] = 12 * trainable / ranks if stage else 8 * trainable
        gradients = (number * trainable / (ranks if stage > 1 else 1)) + (4 * trainable / ranks if stage else 0)

    rows = -(-config.train.batch_size // ranks)
    batch = max(tokens, min(memory.micro_batch_tokens, rows * tokens))
    layer = batch * (number * _ACTIVATIONS * size.width + (0 if setup.on_gpu else 4 * size.heads * tokens))
    kept = size.layers * (batch * number * size.width if memory.gradient_checkpointing else layer)
    targets = min(batch, rows * config.sampling.max_new_tokens) if samples else batch
    logits = 4 * min(targets * size.vocabulary, CHUNK_LOGITS) if size.packs else 16 * batch * size.vocabulary
    phases = {"update": gradients + kept + layer + logits + 4 * head}

    if samples:
        reference = number * (size.total if stage == 3 or memory.offload_reference else size.trainable)
        (host if memory.offload_reference else resident)["reference"] = reference
        (host if memory.offload_rewards else resident)["reward models"] = sum(frozen)
        slots = min(64 if memory.decode_rows == "auto" else memory.decode_rows, -(-config.rl.rollouts // ranks))
        whole = number * size.total * (stage == 3)
        prepacked = (
            0 if setup.on_gpu else min(setup.precision.dtype.itemsize * (size.blocks + head), MOST_PREPACKED_BYTES)
        )
        phases["sampling"] = whole + prepacked + 2 * number * size.layers * size.kv_width * slots * tokens + layer
        visiting = number * (size.total - size.blocks + size.blocks / size.layers)
        phases["reference pass"] = whole + visiting * memory.offload_reference + copies + layer + 2 * logits
    return Estimate(resident, phases, host)


def disk_bytes(config: Config, size: Size, saves: int) -> float:
    """The most that the checkpoints and the model take at once, for a run that saves `saves` times."""
    held = min(saves, config.train.keep_checkpoints + config.train.keep_best + 1)
    return 12 * size.trainable * held + 4 * size.total


def _listed(parts: dict[str, float]) -> str:
    details = ", ".join(f"{name} {amount / GIB:.1f}" for name, amount in parts.items() if amount >= GIB / 20)
    return f"{sum(parts.values()) / GIB:.1f} GiB ({details})"
