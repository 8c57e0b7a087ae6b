"""Estimates a run's memory, disk use and FLOP/s from the model's config alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import transformers

from rlhf.algorithms.base import Term
from rlhf.backends.base import BYTES_PER_SAMPLED_LOGIT, CHUNK_LOGITS, GPU_BYTES_PER_CHUNK_LOGIT
from rlhf.config.schema import Config, Model
from rlhf.models.families import family_of
from rlhf.models.forward.packed_model import PREFILL_TOKENS
from rlhf.models.layers.layout import can_pack
from rlhf.models.layers.linear import MOST_PREPACKED_BYTES
from rlhf.models.layers.projections import MERGED_SHARE
from rlhf.models.layers.quantization import BYTES_PER_WEIGHT
from rlhf.models.structure import buildable, layer_kinds, layer_stacks, output_width, text_body, text_config
from rlhf.models.weights.precision import Precision
from rlhf.models.weights.storage import downcasts_embeddings
from rlhf.training.engines.choice import Sharding
from rlhf.training.optimizers import moment_names
from rlhf.types import Metrics

GIB = 2**30
_PYTHON_BYTES = 0.55 * GIB  # the interpreter and the libraries
CUDA_BYTES = 1.0 * GIB  # the context and NCCL's buffers
FILL = 0.85  # the share of a GPU's memory that a run is planned for, since the estimate is rough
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
    packs: bool  # whether it runs on the packed path, with a fused head
    head: int  # the head's parameters
    active: int  # the parameters of `blocks` that one token uses; fewer than all in a mixture of experts
    pinned: int  # `total` with each tensor rounded up to a power of two, as pinned host memory is
    mlp_width: int
    gated: bool  # whether the MLP is gated, and so multiplies two vectors of `mlp_width`
    query_width: int
    stored: torch.dtype  # the dtype in the model's files
    shrinks: bool  # whether a GPU may keep its frozen blocks in 16 bits
    tables_shrink: bool  # the same for its embeddings and head, if they are stored in 16 bits

    @classmethod
    def of(cls, config: transformers.PreTrainedConfig, settings: Model, has_head: bool = True) -> Self:
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(buildable(config))
        body, text = text_body(model), text_config(config)
        stacks = layer_stacks(body)
        weights = [named for stack in stacks for named in stack.named_parameters()]
        layers, blocks = sum(map(len, stacks)), sum(p.numel() for _, p in weights)
        experts = [p for name, p in weights if ".experts." in name and p.dim() == 3]  # stacked along the first axis
        idle = sum(p[getattr(text, "num_experts_per_tok", len(p)) :].numel() for p in experts)
        width, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        vocabulary = text.vocab_size if has_head else 0
        head = vocabulary * output_width(config)
        untied = 0 if getattr(config, "tie_word_embeddings", False) else head
        total, trainable = (sum(p.numel() for p in part.parameters()) + untied for part in (model, body))
        top = settings.top_layers(layers)
        matrices = [p for _, p in weights if p.dim() > 1]
        if settings.lora:
            trainable = settings.lora.r * sum(p.numel() // min(p.shape[-2:]) + min(p.shape[-2:]) for p in matrices)
            trainable = trainable * (top or layers) // layers
        elif top is not None:
            trainable = blocks * top // layers + head
        # Gemma 4's sizes differ by layer.
        each = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
        kv_width = sum(k.kv_width for k in layer_kinds(config)) // layers
        packs = can_pack(config) and not family_of(config).logit_cap(text)
        inner = getattr(text, "intermediate_size", None) or getattr(text, "ffn_dim", None)
        return cls(
            *(total, trainable, blocks, layers, width, heads, kv_width, vocabulary, packs, head, blocks - idle),
            pinned=sum(map(_power_of_two, [untied, *(p.numel() for p in model.parameters())])),
            mlp_width=inner if isinstance(inner, int) else 4 * width,
            gated=any("gate" in name for name, _ in weights),
            query_width=heads * (getattr(each[0], "head_dim", None) or width // heads),
            stored=config.dtype or torch.float32,
            shrinks=can_pack(config),
            tables_shrink=downcasts_embeddings(config, settings)
            and type(body.get_input_embeddings()) is torch.nn.Embedding,
        )

    @property
    def is_fused(self) -> bool:
        """Whether a GPU runs it with `FusedLayer`."""
        return self.shrinks and self.gated

    def throughput(self, terms: list[Term], seconds: float, extra_passes: float) -> Metrics:
        """FLOPs are those of the weights' matmuls: forward, backward, and `extra_passes` more forward passes.

        These are model FLOPs, as is usual, so work that the fast path skips counts as done.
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
    sharding: Sharding = Sharding.NOTHING
    offloads_optimizer: bool = False
    has_fp32_shards: bool = False  # as under FSDP2, which keeps no 16-bit weights beside them
    device_bytes: int = 80 * GIB


@dataclass
class Estimate:
    """The bytes that one rank needs. Without a GPU, the device is the host."""

    resident: dict[str, float]  # on the device throughout
    phases: dict[str, float]  # on the device, one at a time
    host: dict[str, float]
    snapshot: float = 0  # on the host too, but only if there is room

    @property
    def device_peak(self) -> float:
        return sum(self.resident.values()) + max(self.phases.values())

    @property
    def host_total(self) -> float:
        return sum(self.host.values())

    def summary(self, on_gpu: bool) -> str:
        phase = max(self.phases, key=lambda name: self.phases[name])
        device = self.resident | {phase: self.phases[phase]}
        host = self.host | {"checkpoint snapshot": self.snapshot}
        if not on_gpu:
            return f"Estimated memory per rank: {_listed(device | host)}."
        return f"Estimated memory per rank: GPU {_listed(device)}; host {_listed(host)}."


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
    """`tokens` is the longest sequence, `frozen` each reward model's bytes, `critic` the critic's parameters."""
    memory, ranks, sharding = config.memory, setup.ranks, setup.sharding
    sharded = sharding == Sharding.WEIGHTS
    itemsize, matmul = setup.precision.weight_dtype.itemsize, _matmul_bytes(setup)
    trainable, head = size.trainable + critic, size.head
    trained = _trained(config, size)
    weights = _weight_bytes(config, size, setup, *trained) + itemsize * (
        critic + size.trainable * bool(config.model.lora)
    )
    # 16-bit matmuls read a centred copy of the head, and a cast copy of each block that is kept in fp32.
    fp32_blocks = (
        trained[0] if _half_frozen(config, size, setup) or config.model.quantize else size.blocks * (not sharded)
    )
    copies = 2 * (head + (fp32_blocks + critic) * (itemsize == 4)) * (matmul == 2)
    width, stages = config.parallel.tensor, config.pipeline.stages
    outside, block = size.total - size.blocks, size.blocks / size.layers
    if setup.has_fp32_shards:  # tensor parallelism replicates what is outside the blocks
        weights += (4 - itemsize) * trainable + 4 * outside * (width - 1)
        trainable += outside * (width - 1) * (not config.model.lora)
    resident = {"weights": weights / (ranks if sharded else 1) + copies}
    host = {"runtime": _PYTHON_BYTES + CUDA_BYTES * setup.on_gpu}
    if setup.on_gpu:
        resident["CUDA"] = CUDA_BYTES

    if setup.offloads_optimizer:
        # Two moments, master weights and gradients. With a GPU the last two are pinned, plus two transfer buffers.
        share = trainable // ranks
        host["optimizer"] = (
            8 * share + (8 + 2 * itemsize) * _power_of_two(share) if setup.on_gpu else (16 + itemsize) * share
        )
        gradients = (
            itemsize * (head + size.blocks / size.layers + 2**26)
            if sharding >= Sharding.GRADIENTS
            else itemsize * trainable
        )
    elif setup.has_fp32_shards:
        resident["optimizer"], gradients = 8 * trainable / ranks, 4 * trainable / ranks
    else:
        resident["optimizer"] = 12 * trainable / ranks if sharding else 8 * trainable
        gradients = (itemsize * trainable / (ranks if sharding >= Sharding.GRADIENTS else 1)) + (
            4 * trainable / ranks if sharding else 0
        )
    if sharded:  # the weights that are currently gathered, with their gradients
        gradients += itemsize * (outside + 2 * block / width) * (1 if config.model.lora else 2)
    if stages > 1:
        part = (size.blocks / stages + max(head, outside / 2)) / size.total
        versions = 2 if config.pipeline.schedule == "2bw" else 1
        resident["weights"], gradients = (amount * part * versions for amount in (resident["weights"], gradients))
        resident["optimizer"] *= part

    rows = -(-config.train.batch_size // max(1, ranks // width // stages))
    batch = max(tokens, min(memory.micro_batch_tokens, rows * tokens))
    if stages > 1:  # the first stage has one micro-batch in flight for each stage, or two under 2BW
        batch = -(-rows // config.pipeline.micro_batches) * tokens * versions
    layer = batch * _layer_bytes(config, size, setup, tokens) * (1 + 3 / width) / 4
    targets = min(batch, rows * config.sampling.max_new_tokens) if samples else batch
    depth = (config.model.top_layers(size.layers) if setup.on_gpu else None) or size.layers
    if memory.gradient_checkpointing:
        kept = depth * batch * itemsize * size.width + layer
    else:
        # In the last layer a prompt's tokens skip the MLP, which is about half of it.
        kept = (depth - (1 - targets / batch) / 2 if setup.on_gpu else depth + 1) * layer
    logits = _logit_bytes(config, setup, targets * size.vocabulary) if size.packs else 16 * batch * size.vocabulary
    accumulates = bool(rows * tokens > batch or sharding or ranks > 1)
    if ranks > 1 and stages == 1 and not sharding and not setup.has_fp32_shards:  # DDP's buckets are never freed
        resident["gradients"], gradients = gradients, 0
    if setup.on_gpu:
        # The logits are freed before the backward pass reaches a block, whose gradients replace its activations.
        of_head = 4 * head * (not config.model.lora)
        transient = kept + max(logits, layer / 2) + of_head
        phases = {"update": gradients + transient if accumulates else max(gradients + layer, transient)}
    else:
        phases = {"update": gradients + kept + logits + 4 * head * accumulates}  # if not, its gradient is the only one

    if samples:
        (host if memory.offload_rewards else resident)["reward models"] = sum(frozen) * (
            size.pinned / size.total if memory.offload_rewards and setup.on_gpu else 1
        )
        a_layer, is_served = itemsize * (outside + block) * sharded, bool(config.sampling.server)
        gathered = a_layer if is_served else itemsize * size.total * sharded
        prepacked = (
            0 if setup.on_gpu else min(setup.precision.dtype.itemsize * (size.blocks + head), MOST_PREPACKED_BYTES)
        )
        states = itemsize * size.width * config.sampling.max_new_tokens * -(-config.rl.rollouts // ranks) * setup.on_gpu
        states *= bool(critic or (config.uses_reference and config.sampling.truncates))
        decoding, slots = layer, decode_slots(config, ranks)
        merged = matmul * size.blocks * bool(config.model.lora and not config.model.quantize and not is_served)
        if setup.on_gpu and size.is_fused and 0 < merged <= MERGED_SHARE * setup.device_bytes and not sharded:
            resident["merged adapters"] = merged * ("merged_weights" not in config.fast_paths_off)
        if setup.on_gpu:
            prompt = tokens - config.sampling.max_new_tokens
            prefill = min(max(PREFILL_TOKENS, prompt), -(-slots // config.rl.responses_per_prompt) * prompt)
            # With no backward pass, attention's tensors and the norms' inputs are gone by the time of the MLP.
            a_token = (
                _layer_bytes(config, size, setup, tokens) - (4 * _attention_bytes(setup) + 2 * itemsize) * size.width
            )
            decoding = max(a_token * prefill * (1 + 3 / width) / 4, BYTES_PER_SAMPLED_LOGIT * slots * size.vocabulary)
        cache = 2 * _attention_bytes(setup) * size.layers * size.kv_width * slots * tokens
        phases["sampling"] = gathered + prepacked + cache + states + decoding
        if is_served:
            states, phases["sampling"] = 0, gathered + layer + logits
        if config.uses_reference and not config.rl.reference_triton:
            separate = sharded or memory.offload_reference
            reference = frozen_bytes(config, size, setup, pinned=memory.offload_reference)
            if not separate:  # it shares the policy's frozen weights
                reference -= _weight_bytes(config, size, setup, *trained) - itemsize * sum(trained)
            if sharded and size.shrinks:  # it is sharded, in its stored dtype
                reference = reference / itemsize * size.stored.itemsize / ranks
                gathered += a_layer * (not memory.offload_reference)
            (host if memory.offload_reference else resident)["reference"] = reference
            streamed = _weight_bytes(config, size, setup, 0, 0) - _block_bytes(config, size, setup) * size.blocks
            streamed += itemsize * size.blocks / size.layers
            own_copies = 2 * head * (matmul == 2) if _half_frozen(config, size, setup) else copies
            transient = (
                states + own_copies + layer + logits * (1 if setup.on_gpu and not config.sampling.truncates else 2)
            )
            phases["reference pass"] = gathered + streamed * memory.offload_reference + transient
        if setup.on_gpu and size.shrinks and not (is_served or config.train.deterministic):
            # The sampler pauses rows while the cache is full, so the cache takes only what is left.
            excess = sum(resident.values()) + phases["sampling"] - FILL * setup.device_bytes
            phases["sampling"] -= min(max(excess, 0), cache - cache / slots)
    if setup.on_gpu:
        # A model is loaded on the host and exported from it, but never both at once.
        merges = not (config.model.lora and config.model.lora.export == "adapter")
        small = config.model.lora or itemsize == 2
        transient = size.total * max(
            size.stored.itemsize if small else 4, (4 if config.model.lora else itemsize) * merges / ranks
        )
        if (sharded or stages > 1) and size.shrinks:  # it stays memory-mapped, in the OS's page cache
            transient = 4 * outside + 2 * GIB
        host["loading or export"] = max(0.0, transient - host.get("optimizer", 0))
    return Estimate(resident, phases, host)


def snapshot_bytes(config: Config, size: Size, ranks: int, rounds: int) -> float:
    """Returns the size of the snapshot of weights and moments that a rank saves while training goes on."""
    intervals = (config.train.checkpoint_every, config.train.eval_every * config.train.keep_best)
    tensors = 1 + len(moment_names(config.optimizer))
    return 4 * tensors * size.trainable / ranks if any(0 < every < rounds for every in intervals) else 0


def frozen_bytes(config: Config, size: Size, setup: Setup, pinned: bool = False) -> float:
    """Returns the size of an unsharded reference model."""
    return _weight_bytes(config, size, setup, 0, 0) * (size.pinned / size.total if pinned and setup.on_gpu else 1)


def teacher_bytes(config: Config, size: Size, setup: Setup) -> float:
    if setup.sharding == Sharding.WEIGHTS and size.shrinks:  # sharded in its stored dtype, and gathered block by block
        gathered = size.total - size.blocks + size.blocks / size.layers
        return size.stored.itemsize * size.total / setup.ranks + setup.precision.weight_dtype.itemsize * gathered
    unquantized = config.model_copy(update={"model": config.model.model_copy(update={"quantize": None})})
    return frozen_bytes(unquantized, size, setup, pinned=config.memory.offload_reference)


def decode_slots(config: Config, ranks: int) -> int:
    """Returns the most responses that a rank decodes at once."""
    return min(config.memory.decode_rows, -(-config.rl.rollouts // ranks))


def _trained(config: Config, size: Size) -> tuple[int, int]:
    """Returns how many of the model's own weights train, inside its blocks and outside them."""
    top = config.model.top_layers(size.layers)
    blocks = size.blocks * (size.layers if top is None else top) // size.layers
    return (0, 0) if config.model.lora else (blocks, size.trainable - blocks)


def _matmul_bytes(setup: Setup) -> int:
    return 2 if setup.precision.name in ("bf16", "fp16") else 4


def _half_frozen(config: Config, size: Size, setup: Setup) -> bool:
    """Whether frozen weights are stored in 16 bits."""
    allowed = setup.on_gpu and not setup.sharding and config.model.weights != "fp32"
    return allowed and size.shrinks and _matmul_bytes(setup) == 2


def _block_bytes(config: Config, size: Size, setup: Setup) -> float:
    """Returns the bytes for each frozen parameter in a block."""
    unquantized = 2 if _half_frozen(config, size, setup) else setup.precision.weight_dtype.itemsize
    return BYTES_PER_WEIGHT if config.model.quantize else unquantized


def _weight_bytes(config: Config, size: Size, setup: Setup, trained_blocks: int, trained_rest: int) -> float:
    itemsize = setup.precision.weight_dtype.itemsize
    half_tables = _half_frozen(config, size, setup) and size.tables_shrink and size.stored == setup.precision.dtype
    table = 2 if half_tables else itemsize
    frozen = _block_bytes(config, size, setup) * (size.blocks - trained_blocks)
    return itemsize * (trained_blocks + trained_rest) + frozen + table * (size.total - size.blocks - trained_rest)


def _layer_bytes(config: Config, size: Size, setup: Setup, tokens: int) -> float:
    """Returns the activation bytes that a layer saves for each token, for the backward pass."""
    itemsize, matmul = setup.precision.weight_dtype.itemsize, _matmul_bytes(setup)
    if not setup.on_gpu:
        return itemsize * _ACTIVATIONS * size.width + 4 * size.heads * tokens
    if size.is_fused:
        inner = _attention_bytes(setup)
        # The residual stream twice; its two norms; attention's inputs before and after RoPE, and its output; the MLP.
        vectors = 2 * size.width + 3 * size.query_width + 5 * size.kv_width + 3 * size.mlp_width
        matmul_inputs = 2 * size.width + size.query_width + size.mlp_width
        copies = itemsize * matmul_inputs if config.model.quantize else 0  # peft's adapters take fp32
        return 2 * itemsize * size.width + inner * vectors + copies
    attention, inside = _attention_bytes(setup) * 4 * size.width, 3 if size.gated else 1
    if config.model.lora:  # the norms' inputs, and the adapters'
        return attention + itemsize * (5 * size.width + (inside + 1) * size.mlp_width)
    norms = itemsize * size.width * (4 if size.gated else 2)
    inputs = matmul * size.width * (6 if size.gated and matmul < itemsize else 3)  # each matmul casts its own
    return attention + norms + inputs + matmul * (inside + 1) * size.mlp_width


def _logit_bytes(config: Config, setup: Setup, logits: int) -> int:
    """Returns the memory of the fused head's chunk. A loss that needs every logit makes fp32 copies of it."""
    if not setup.on_gpu:
        return 4 * min(logits, CHUNK_LOGITS)
    reads_all = config.rl.entropy_coef or config.sft.label_smoothing or config.distill.teacher
    return (20 if reads_all else _matmul_bytes(setup)) * min(logits, setup.device_bytes // GPU_BYTES_PER_CHUNK_LOGIT)


def _attention_bytes(setup: Setup) -> int:
    return (setup.precision.attention_dtype or setup.precision.weight_dtype).itemsize


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0


def disk_bytes(config: Config, size: Size, saves: int) -> float:
    """Returns the peak disk use of the checkpoints and the model, for a run that saves `saves` times."""
    held = min(saves, config.train.keep_checkpoints + config.train.keep_best + 1)
    return (16 if config.pipeline.schedule == "2bw" else 12) * size.trainable * held + 4 * size.total


def _listed(parts: dict[str, float]) -> str:
    details = ", ".join(f"{name} {amount / GIB:.1f}" for name, amount in parts.items() if amount >= GIB / 20)
    return f"{sum(parts.values()) / GIB:.1f} GiB ({details})"
