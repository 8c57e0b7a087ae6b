"""Estimates a run's memory and disk use from the model's config alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.backends.base import BYTES_PER_SAMPLED_LOGIT, CHUNK_LOGITS, GPU_BYTES_PER_CHUNK_LOGIT
from rlhf.config.schema import Config
from rlhf.models.forward.packed_model import PREFILL_TOKENS
from rlhf.models.layers.linear import MOST_PREPACKED_BYTES
from rlhf.models.layers.projections import MERGED_SHARE
from rlhf.models.layers.quantization import BYTES_PER_WEIGHT
from rlhf.models.weights.precision import Precision
from rlhf.training.activations import Activations
from rlhf.training.engines.choice import Sharding
from rlhf.training.model_size import Size, power_of_two
from rlhf.training.optimizers import moment_names

GIB = 2**30
_PYTHON_BYTES = 0.55 * GIB  # the interpreter and the libraries
CUDA_BYTES = 1.0 * GIB  # the context and NCCL's buffers
FILL = 0.85  # the share of a GPU's memory that a run is planned for, since the estimate is rough
_FILL_OF_THE_REST = 0.6  # or, if that is more, this share of what the weights leave, which are known exactly


@dataclass(frozen=True)
class Setup:
    ranks: int
    on_gpu: bool
    precision: Precision
    sharding: Sharding = Sharding.NOTHING
    offloads_optimizer: bool = False
    has_fp32_shards: bool = False  # as under FSDP2, which keeps no 16-bit weights beside them
    device_bytes: int = 80 * GIB
    has_linear_kernels: bool = False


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

    def planned(self, device_bytes: int) -> float:
        """Returns how much of a GPU's memory the run may plan to use."""
        resident = sum(self.resident.values())
        return max(
            FILL * device_bytes,
            min(resident, device_bytes) * (1 - _FILL_OF_THE_REST) + _FILL_OF_THE_REST * device_bytes,
        )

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
    fp32_blocks = trained[0] if _half_frozen(config, setup) or config.model.quantize else size.blocks * (not sharded)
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
            8 * share + (8 + 2 * itemsize) * power_of_two(share) if setup.on_gpu else (16 + itemsize) * share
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
    a_token = Activations(config.model, size, setup.precision, setup.on_gpu, setup.has_linear_kernels, tokens)
    layer = batch * a_token.saved() * (1 + 3 / width) / 4
    # A stack of experts is dequantized for each matmul, and its gradient is made before it is added.
    stack = size.experts / max(1, sum(block.routed > 0 for block in size.each)) * 2 / 3
    unpacked = matmul * stack * bool(config.model.quantize)
    in_backward = batch * a_token.transient() + unpacked + (matmul + itemsize) * stack * (not config.model.lora)
    targets = min(batch, rows * config.sampling.max_new_tokens) if samples else batch
    depth = (config.model.top_layers(size.layers) if setup.on_gpu else None) or size.layers
    if memory.gradient_checkpointing:
        kept = depth * batch * itemsize * size.width + layer
    else:
        # In the last layer a prompt's tokens skip the MLP, which is about half of it.
        skipped = (1 - targets / batch) / 2 * (size.packs and not size.experts)
        kept = (depth - skipped if setup.on_gpu else depth + 1) * layer
        kept += matmul * size.trainable * bool(config.model.lora and size.experts)  # their adapters, cast and reordered
    logits = _logit_bytes(config, size, setup, targets) if size.fuses_head else 16 * batch * size.vocabulary
    accumulates = bool(rows * tokens > batch or sharding or ranks > 1)
    if ranks > 1 and stages == 1 and not sharding and not setup.has_fp32_shards:  # DDP's buckets are never freed
        resident["gradients"], gradients = gradients, 0
    if setup.on_gpu:
        # The logits are freed before the backward pass reaches a block, whose gradients replace its activations.
        of_head = 4 * head * (not config.model.lora)
        transient = kept + max(logits, layer / 2, in_backward) + of_head
        phases = {"update": gradients + transient if accumulates else max(gradients + layer + in_backward, transient)}
    else:
        phases = {
            "update": gradients + kept + max(logits, in_backward) + 4 * head * accumulates
        }  # if not, its gradient is the only one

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
        merged = (
            matmul
            * (size.blocks - size.experts)
            * bool(config.model.lora and not config.model.quantize and not is_served)
        )
        if setup.on_gpu and size.is_fused and 0 < merged <= MERGED_SHARE * setup.device_bytes and not sharded:
            resident["merged adapters"] = merged * ("merged_weights" not in config.fast_paths_off)
        if setup.on_gpu:
            prompt = tokens - config.sampling.max_new_tokens
            prefill = min(max(PREFILL_TOKENS, prompt), -(-slots // config.rl.responses_per_prompt) * prompt)
            prefilling = a_token.inference() * prefill * (1 + 3 / width) / 4
            decoding = max(prefilling, BYTES_PER_SAMPLED_LOGIT * slots * size.vocabulary)
        cache = a_token.attention * size.cached * slots * tokens
        phases["sampling"] = gathered + prepacked + cache + 4 * size.state * slots + states + decoding + unpacked
        if is_served:
            states, phases["sampling"] = 0, gathered + layer + logits
        if config.uses_reference and not config.rl.reference_triton:
            separate = sharded or memory.offload_reference
            reference = frozen_bytes(config, size, setup, pinned=memory.offload_reference)
            if not separate:  # it shares the policy's frozen weights
                reference -= _weight_bytes(config, size, setup, *trained) - itemsize * sum(trained)
            if sharded and size.packs:  # it is sharded, in its stored dtype
                reference = reference / itemsize * size.stored.itemsize / ranks
                gathered += a_layer * (not memory.offload_reference)
            (host if memory.offload_reference else resident)["reference"] = reference
            streamed = _weight_bytes(config, size, setup, 0, 0) - _block_bytes(config, size, setup) * size.blocks
            streamed += itemsize * size.blocks / size.layers
            own_copies = 2 * head * (matmul == 2) if _half_frozen(config, setup) else copies
            transient = (
                states + own_copies + layer + logits * (1 if setup.on_gpu and not config.sampling.truncates else 2)
            )
            phases["reference pass"] = gathered + streamed * memory.offload_reference + transient
        if setup.on_gpu and size.packs and not (is_served or config.train.deterministic):
            # The sampler pauses rows while the cache is full, so the cache takes only what is left.
            excess = (
                sum(resident.values())
                + phases["sampling"]
                - Estimate(resident, phases, host).planned(setup.device_bytes)
            )
            phases["sampling"] -= min(max(excess, 0), cache - cache / slots)
    if setup.on_gpu:
        # A model is loaded on the host and exported from it, but never both at once.
        merges = not (config.model.lora and config.model.lora.export == "adapter")
        small = config.model.lora or itemsize == 2
        transient = size.total * max(
            size.stored.itemsize if small else 4, (4 if config.model.lora else itemsize) * merges / ranks
        )
        if (
            sharded or stages > 1
        ) and size.packs:  # it stays memory-mapped, but for experts, which are stacked as they load
            transient = 4 * outside + 2 * GIB + size.stored.itemsize * size.experts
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
    if setup.sharding == Sharding.WEIGHTS and size.packs:  # sharded in its stored dtype, and gathered block by block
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


def _half_frozen(config: Config, setup: Setup) -> bool:
    """Whether frozen weights are stored in 16 bits."""
    return setup.on_gpu and not setup.sharding and config.model.weights != "fp32" and _matmul_bytes(setup) == 2


def _block_bytes(config: Config, size: Size, setup: Setup) -> float:
    """Returns the mean bytes of a frozen parameter in a block."""
    itemsize = setup.precision.weight_dtype.itemsize
    small = BYTES_PER_WEIGHT if config.model.quantize else 2 if _half_frozen(config, setup) else itemsize
    return itemsize - (itemsize - small) * size.shrinkable / size.blocks


def _weight_bytes(config: Config, size: Size, setup: Setup, trained_blocks: int, trained_rest: int) -> float:
    itemsize = setup.precision.weight_dtype.itemsize
    half_tables = _half_frozen(config, setup) and size.tables_shrink and size.stored == setup.precision.dtype
    table = 2 if half_tables else itemsize
    frozen = _block_bytes(config, size, setup) * (size.blocks - trained_blocks)
    return itemsize * (trained_blocks + trained_rest) + frozen + table * (size.total - size.blocks - trained_rest)


def _logit_bytes(config: Config, size: Size, setup: Setup, targets: int) -> int:
    """Returns the memory of the fused head's chunk. A loss that needs every logit makes fp32 copies of it."""
    logits, capping = targets * size.vocabulary, 8 * size.caps_logits
    if not setup.on_gpu:
        return max(4, capping) * min(logits, CHUNK_LOGITS)
    reads_all = config.rl.entropy_coef or config.sft.label_smoothing or config.distill.teacher
    a_logit = 20 if reads_all else capping or _matmul_bytes(setup)
    return a_logit * min(logits, setup.device_bytes // GPU_BYTES_PER_CHUNK_LOGIT)


def disk_bytes(config: Config, size: Size, saves: int) -> float:
    """Returns the peak disk use of the checkpoints and the model, for a run that saves `saves` times."""
    held = min(saves, config.train.keep_checkpoints + config.train.keep_best + 1)
    return (16 if config.pipeline.schedule == "2bw" else 12) * size.trainable * held + 4 * size.total


def _listed(parts: dict[str, float]) -> str:
    details = ", ".join(f"{name} {amount / GIB:.1f}" for name, amount in parts.items() if amount >= GIB / 20)
    return f"{sum(parts.values()) / GIB:.1f} GiB ({details})"
