"""Keeps the names of earlier releases working where they were. Those that need code of their own are in `retired`."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

# Each earlier module, and the modules that hold what it lost.
MOVED = {
    "rlhf.algorithms.advantages": ".algorithms.rl.advantages",
    "rlhf.algorithms.base": ".algorithms.base",
    "rlhf.algorithms.controls": ".algorithms.rl.controls",
    "rlhf.algorithms.distill": ".algorithms.supervised.distill",
    "rlhf.algorithms.dpo": ".algorithms.supervised.dpo",
    "rlhf.algorithms.group": ".algorithms.rl.on_policy",
    "rlhf.algorithms.health": ".algorithms.rl.summaries .algorithms.rl.health",
    "rlhf.algorithms.losses": ".algorithms.rl.losses .algorithms.supervised.losses",
    "rlhf.algorithms.on_policy": ".algorithms.rl.on_policy .retired",
    "rlhf.algorithms.ppo": ".algorithms.rl.on_policy",
    "rlhf.algorithms.reward_modeling": ".algorithms.supervised.reward_modeling",
    "rlhf.algorithms.sft": ".algorithms.supervised.sft",
    "rlhf.algorithms.supervised": ".algorithms.supervised.base",
    "rlhf.data.batching": ".backends.attention",
    "rlhf.data.cells": ".data.messages",
    "rlhf.data.order": ".data.order",
    "rlhf.jobs.metrics": "reward_models.metrics",
    "rlhf.jobs.rl": ".retired",
    "rlhf.jobs.speaker": ".jobs.inference",
    "rlhf.models.attention": ".backends.cpu.attention .backends.attention",
    "rlhf.models.buffers": ".backends .backends.cpu.buffers .backends.cpu.attention .retired",
    "rlhf.models.first_layer": ".backends.modules .models.skipped_rows .retired",
    "rlhf.models.fused_attention": ".backends.cpu.attention",
    "rlhf.models.gelu": ".backends.cpu.layers",
    "rlhf.models.kernels": ".models.linear .backends.cpu.layers .retired",
    "rlhf.models.last_layer": ".models.skipped_rows",
    "rlhf.models.native": "",
    "rlhf.models.native.library": ".backends.cpu.native.library",
    "rlhf.models.neox": ".models.families.gpt_neox .retired",
    "rlhf.models.offload": ".models.offload",
    "rlhf.models.own_products": ".backends.cpu.products",
    "rlhf.models.packed": ".models.packed_model",
    "rlhf.models.packing": ".retired .backends .models.layout",
    "rlhf.models.prediction": ".backends.logits",
    "rlhf.models.products": ".backends.cpu.products .retired",
    "rlhf.rollout.alignment": "reward_models.alignment",
    "rlhf.rollout.deadline": "reward_models.deadline",
    "rlhf.rollout.draws": ".backends.logits",
    "rlhf.rollout.experience": ".rollout.collector .retired",
    "rlhf.rollout.rewards": "reward_models.contract reward_models.reward_set",
    "rlhf.rollout.sampler": ".rollout.sampling .rollout.local_sampler",
    "rlhf.training.checkpoints": ".training.checkpoints.store",
    "rlhf.training.cpu_adamw": ".backends.cpu.adamw",
    "rlhf.training.deepspeed_engine": ".training.engines.deepspeed",
    "rlhf.training.deepspeed_settings": ".training.engines.deepspeed_settings",
    "rlhf.training.engine": ".training.engines.base",
    "rlhf.training.pipeline_engine": ".training.engines.pipeline",
    "rlhf.training.resume": ".training.checkpoints.resume",
    "rlhf.training.snapshots": ".training.checkpoints.snapshots",
    "rlhf.training.torch_engine": ".training.engines.pytorch",
    "reward_models.panel": "reward_models.reward_set",
}
RENAMED = {
    "Dice": "Seeds",
    "Panel": "RewardSet",
    "Speaker": "InferenceModel",
    "Resident": "FrozenModel",
    "Whole": "Unsharded",
    "Sampler": "LocalSampler",
    "KernelLinear": "MixedLinear",
    "KernelConv1D": "MixedConv1D",
    **dict.fromkeys(["PPO", "GroupBaseline"], "OnPolicy"),
}
# Of attributes, methods and arguments, in the classes of these modules.
RENAMED_MEMBERS = {"dice": "seeds", "whole": "unsharded", "merit": "eval_score", "panel": "reward_set"}
_WITH_RENAMED_MEMBERS = ("rlhf.algorithms.", "rlhf.training.", "rlhf.jobs.rl", "rlhf.types")
# For each class, where its instances now have what they had under these names.
_MOVED_MEMBERS = {
    "reward_models.classifier:ClassifierScorer": {"resident": "frozen"},
    "rlhf.jobs.rl:RLJob": {"panel": "reward_set"},
    "rlhf.models.packed_model:CachedDecoder": {
        "device": "model.device",
        **{name: f"cache.{name}" for name in ("cache_for", "layers", "lengths", "max_tokens", "slots", "write")},
    },
}
_RETIRED_MEMBERS: dict[str, tuple[str, Callable[[Callable[..., object]], object]]] = {
    "rlhf.algorithms.rl.on_policy:OnPolicy": ("advantages", lambda method: method),
    "rlhf.rollout.episode:Episode": ("table", property),
}
_WITH_OLD_MEMBERS = (*_WITH_RENAMED_MEMBERS, *(key.split(":")[0] for key in (*_MOVED_MEMBERS, *_RETIRED_MEMBERS)))


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED and not name.startswith(_WITH_OLD_MEMBERS):
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin) if type(spec.loader) is SourceFileLoader else spec.loader
            return spec
        return ModuleSpec(name, _Loader(name, ""), is_package=True) if name in MOVED else spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        if self.name in MOVED:
            vars(module)["__getattr__"] = functools.partial(_moved, self.name)
        for kind in vars(module).values() if self.name.startswith(_WITH_OLD_MEMBERS) else ():
            if isinstance(kind, type) and kind.__module__ == self.name:
                _add_old_members(kind)


def _moved(module: str, name: str) -> object:
    for known in () if name.startswith("__") else (RENAMED.get(name), name):
        for place in MOVED[module].split():
            if known in (names := vars(import_module(place, "rlhf"))):
                return names[known]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _add_old_members(kind: type) -> None:
    key = f"{kind.__module__}:{kind.__name__}"
    for old, place in _MOVED_MEMBERS.get(key, {}).items():
        setattr(kind, old, _alias_of(place))
    if key in _RETIRED_MEMBERS:
        retired, wrap = _RETIRED_MEMBERS[key]
        setattr(
            kind, retired, wrap(lambda *given, **named: vars(import_module("rlhf.retired"))[retired](*given, **named))
        )
    if not kind.__module__.startswith(_WITH_RENAMED_MEMBERS):
        return
    for name, member in list(vars(kind).items()):
        if inspect.isfunction(member) and inspect.signature(member).parameters.keys() & set(RENAMED_MEMBERS.values()):
            setattr(kind, name, _taking_old_arguments(member))
    for old, new in RENAMED_MEMBERS.items():
        if new in vars(kind) or new in inspect.get_annotations(kind):
            setattr(kind, old, _alias_of(new))
    if kind.__name__ in ("Engine", "OnPolicy"):
        kind.__init_subclass__ = classmethod(_follow_old_overrides)  # type: ignore[assignment]


def _follow_old_overrides(subclass: Any) -> None:
    for old in RENAMED_MEMBERS.keys() & vars(subclass):
        setattr(subclass, RENAMED_MEMBERS[old], vars(subclass)[old])
    if hasattr(subclass, "_estimates") and subclass.advantages is not import_module("rlhf.retired").OnPolicy.advantages:
        subclass._estimates = import_module("rlhf.retired").estimates


def _taking_old_arguments(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*arguments: object, **named: object) -> object:
        return function(*arguments, **{RENAMED_MEMBERS.get(name, name): value for name, value in named.items()})

    return call


def _alias_of(path: str) -> property:
    owner, _, name = path.rpartition(".")
    return property(
        attrgetter(path), lambda self, value: setattr(attrgetter(owner)(self) if owner else self, name, value)
    )
