"""Fills in the `memory` keys that are `auto`: the fastest values with which the run is estimated to fit."""

import itertools
from collections.abc import Callable, Iterator

from transformers import PreTrainedConfig

from rlhf.backends import backend_for
from rlhf.backends.base import Backend
from rlhf.config.fields import AUTO
from rlhf.config.schema import Config, Memory
from rlhf.config.unused import unused_keys
from rlhf.jobs.preflight.defaults import Choice
from rlhf.jobs.preflight.machine import memory_needs
from rlhf.models.layers.layout import can_pack
from rlhf.models.structure import state_bytes, text_config
from rlhf.training import costs
from rlhf.world import World

_SWITCHES = ("gradient_checkpointing", "offload_reference", "offload_rewards")  # the slowest first
_EFFICIENT_TOKENS, _LEAST_TOKENS = 4096, 512  # below the first, recomputing activations is the smaller loss


def device_bytes(config: Config, world: World) -> int:
    """Returns the memory of the fullest GPU, less what other processes hold. Every rank must call this."""
    total, free = world.backend.total_memory(), None if config.train.deterministic else world.backend.free_memory()
    return min(world.gather(min(total, int(free + costs.CUDA_BYTES)) if free else total))


def fastest_memory(config: Config, model: PreTrainedConfig) -> Memory:
    """Returns the settings for a device with room to spare."""
    device = backend_for()
    # The sizes change the rounding, so a deterministic run takes those that every device has.
    backend = Backend(device.device) if config.train.deterministic else device
    pages = can_pack(model) and "paged_cache" not in config.fast_paths_off
    a_row = text_config(model).vocab_size, state_bytes(model) if pages else 0
    fastest = {
        "decode_rows": backend.decode_rows(*a_row) if pages else Backend(device.device).decode_rows(*a_row),
        "micro_batch_tokens": backend.micro_batch_tokens(),
        **dict.fromkeys(_SWITCHES, False),
    }
    return config.memory.model_copy(update={key: fastest[key] for key in open_keys(config)})


def choose_memory(
    config: Config,
    model: PreTrainedConfig,
    world: World,
    setup: costs.Setup,
    estimate: Callable[[Config], costs.Estimate],
) -> Memory:
    """If nothing fits, returns what comes closest."""
    shortfalls = dict[Memory, int]()
    for memory in _candidates(config, fastest_memory(config, model), setup.on_gpu):
        found = estimate(config.model_copy(update={"memory": memory}))
        needs, limits = memory_needs(found, world), {"GPU": found.planned(setup.device_bytes)}
        excess = sum(max(0, int(needed - limits.get(place, present))) for place, (needed, present) in needs.items())
        if not (shortfalls.setdefault(memory, excess)):
            break
    return min(shortfalls, key=shortfalls.__getitem__)


def explained(config: Config, chosen: Memory, trainer: str, setup: costs.Setup) -> Iterator[Choice]:
    """Yields the choices that are worth a line: a GPU's sizes, and each switch that is turned on."""
    unused = unused_keys(config.model_copy(update={"memory": chosen}), trainer)
    room = f"for {setup.device_bytes / costs.GIB:.0f} GiB of GPU memory"
    for key in (key for key in open_keys(config) if f"memory.{key}" not in unused):
        if (value := getattr(chosen, key)) is True:
            yield Choice(f"memory.{key}", value, "the run would not fit without it")
        elif key not in _SWITCHES and setup.on_gpu:
            yield Choice(f"memory.{key}", value, "`train.deterministic` is set" if config.train.deterministic else room)


def _candidates(config: Config, fastest: Memory, on_gpu: bool) -> Iterator[Memory]:
    """Yields settings from the fastest to the smallest. On a CPU, only what leaves the result as it is may vary."""
    keys = open_keys(config)
    switches = [key for key in _SWITCHES[: None if on_gpu else 1] if key in keys]
    sizes = [fastest.micro_batch_tokens]
    while on_gpu and not config.train.deterministic and "micro_batch_tokens" in keys and sizes[-1] > _LEAST_TOKENS:
        sizes.append(sizes[-1] // 2)
    efficient = [size for size in sizes if size >= min(sizes[0], _EFFICIENT_TOKENS)]
    for group in (efficient, *([size] for size in sizes[len(efficient) :])):
        for values, size in itertools.product(itertools.product((False, True), repeat=len(switches)), group):
            yield fastest.model_copy(update=dict(zip(switches, values, strict=True)) | {"micro_batch_tokens": size})


def open_keys(config: Config) -> list[str]:
    return [key for key, value in config.memory if value == AUTO]
