"""Finds the settings that would make a run fit in memory, by estimating it again with each."""

import json
from collections.abc import Callable, Iterator

from rlhf.config.lora import Lora
from rlhf.config.schema import Config
from rlhf.jobs.preflight.machine import memory_needs
from rlhf.training import costs
from rlhf.world import World

_AFTER_RUNNING_OUT = 0.75  # a fraction of the estimate, which has just proved too low
_WORTH_NAMING = 0.99


def advice(
    config: Config,
    world: World,
    estimate: Callable[[Config], costs.Estimate],
    longest: int,
    can_quantize: bool,
    ran_out: bool,
) -> str:
    """`longest` is the longest example in tokens, and `ran_out` says that the device has just run out of memory."""
    first = estimate(config)
    limits = {place: present for place, (_, present) in memory_needs(first, world).items()}
    if ran_out:
        place, (needed, present) = next(iter(memory_needs(first, world).items()))
        limits[place] = min(present, _AFTER_RUNNING_OUT * needed)

    def excess(changes: dict[str, object]) -> float:
        needs = memory_needs(estimate(_changed(config, changes)), world)
        return sum(max(0.0, needs[place][0] - limit) for place, limit in limits.items())

    changes: dict[str, object] = {}
    for key, value in _remedies(config, world, longest, can_quantize):
        if excess(changes):
            changes[key] = value
    # Drop the changes that are not needed, starting with those that would alter the run's result.
    least = excess(changes)
    for key in reversed(list(changes)):
        rest = {other: value for other, value in changes.items() if other != key}
        if ("model.quantize" not in rest or key != "model.lora.r") and excess(rest) * _WORTH_NAMING <= least:
            changes = rest
    more = "more ranks with configs/fsdp2.yaml, shorter sequences or a smaller model; see docs/scaling.md."
    if not changes:
        return f"No `memory` key would help. It needs {more}"
    flags = " ".join(f"--{key} {json.dumps(value).strip(chr(34))}" for key, value in changes.items())
    needs = memory_needs(estimate(_changed(config, changes)), world)
    amounts = " and ".join(f"{needed / costs.GIB:.1f} GiB of {place} memory" for place, (needed, _) in needs.items())
    text = f"With {flags} it would need an estimated {amounts}"
    text += f", which is still too much: it also needs {more}" if any(a > b for a, b in needs.values()) else "."
    return text + (" A change to `model` starts a new run." if ran_out and "--model." in flags else "")


def _remedies(config: Config, world: World, longest: int, can_quantize: bool) -> Iterator[tuple[str, object]]:
    """Yields setting changes, from those that only cost time to those that change what is trained."""
    memory = config.memory
    yield "memory.gradient_checkpointing", True
    rows, tokens = costs.decode_slots(config, world.size), memory.micro_batch_tokens
    while rows > 4 or tokens > longest:
        if rows > 4:
            yield "memory.decode_rows", (rows := rows // 2)
        if tokens > longest:
            yield "memory.micro_batch_tokens", (tokens := max(longest, tokens // 2))
    if world.backend.has_own_memory:
        yield "memory.offload_rewards", True
        if not config.model.lora:  # with LoRA, the reference takes no extra memory
            yield "memory.offload_reference", True
    if config.pipeline.stages == 1:
        if not config.model.lora:
            yield "model.lora.r", Lora().r
        if can_quantize:
            yield "model.quantize", "4bit"


def _changed(config: Config, changes: dict[str, object]) -> Config:
    values = config.model_dump()
    for key, value in changes.items():
        section, name, *inner = key.split(".")
        values[section][name] = {inner[0]: value} if inner else value
    return Config.model_validate(values)
