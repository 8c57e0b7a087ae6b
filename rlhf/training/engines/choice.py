"""Which engine a run gets, what that engine needs, and how it shards. The jobs ask this, and name no engine."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from torch import nn
from transformers import PreTrainedConfig

from rlhf.config import launcher
from rlhf.config.schema import Config, Model
from rlhf.errors import InputError, require
from rlhf.models.layers.layout import can_split
from rlhf.models.structure import text_config
from rlhf.models.weights.precision import Precision
from rlhf.plugins import import_callable
from rlhf.training.engines.base import Engine
from rlhf.training.engines.deepspeed_settings import DeepSpeedSettings
from rlhf.training.engines.double_buffered import DoubleBufferedEngine
from rlhf.training.engines.pipeline import PipelineEngine
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.world import World

log = logging.getLogger(__name__)


class Sharding(IntEnum):
    """What the ranks split between them. Each level includes those before it, as ZeRO's stages do."""

    NOTHING = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3


@dataclass
class EngineChoice:
    config: Config
    world: World
    _deepspeed: DeepSpeedSettings | None = None

    def read_launcher(self, config: Config) -> Config:
        """Returns `config` with the launcher's values for the keys that it leaves unset."""
        if deepspeed := DeepSpeedSettings.find(config):
            config = deepspeed.fill_in(config, self.world)
        self._deepspeed = deepspeed
        return config

    @property
    def sharding(self) -> Sharding:
        if self._uses_fsdp:
            return Sharding.WEIGHTS
        return Sharding(self._deepspeed.stage if self._deepspeed else 0)

    @property
    def shards_weights(self) -> bool:
        """Whether no rank holds the entire model, which is also true of a pipeline."""
        return self.sharding == Sharding.WEIGHTS or self.config.pipeline.stages > 1

    @property
    def offloads_optimizer(self) -> bool:
        return bool(self._deepspeed and self._deepspeed.offloads_optimizer)

    @property
    def has_fp32_shards(self) -> bool:
        """Whether the shards are the fp32 weights themselves, with no 16-bit copy beside them."""
        return self._uses_fsdp

    @property
    def manages_weights(self) -> bool:
        """Whether the engine moves the weights into buffers of its own, which hold one floating-point type."""
        return bool(self._deepspeed) or self._uses_fsdp

    @property
    def has_fp32_masters(self) -> bool:
        """Whether the model may run on 16-bit weights. Under FSDP2, a CPU would gain nothing by that."""
        shards = self._uses_fsdp and self.world.size > self.config.parallel.tensor
        wants_half = self.world.backend.prefers_half or self.config.model.weights == "half"
        return bool(self._deepspeed) or (shards and wants_half)

    def check_model(self, model: PreTrainedConfig, allows_pipeline: bool) -> None:
        if self._uses_fsdp and self._deepspeed:
            raise InputError("FSDP2 and `parallel.tensor` take the place of DeepSpeed. Launch with configs/fsdp2.yaml.")
        if (self.config.parallel.fsdp or launcher.asks_for_fsdp()) and self.world.size == 1:
            log.warning("FSDP2 has no effect in one process.")
        if self.config.parallel.tensor > 1:
            self._check_tensor_parallel(model)
        if self.config.pipeline.stages > 1:
            self._check_pipeline(model, allows_pipeline)

    def check_settings(self, config: Config) -> None:
        """`config` has its derived defaults by now."""
        if self._deepspeed:
            self._deepspeed.check(config, self.world)

    def check_with_library(self) -> None:
        """The checks that import the engine's library, which takes seconds."""
        if self._deepspeed:
            self._deepspeed.check_keys()
        self._engine_class()

    def with_launcher_precision(self, settings: Model) -> Model:
        asked = {self._deepspeed.origin: self._deepspeed.precision} if self._deepspeed else {}
        for origin, name in (asked | {"The launcher": os.environ.get("ACCELERATE_MIXED_PRECISION")}).items():
            if name in ("bf16", "fp16"):
                if settings.precision not in ("auto", name):
                    raise InputError(
                        f"{origin} switches on {name}, but `model.precision` is {settings.precision}. Keep one."
                    )
                settings = settings.model_copy(update={"precision": name})
        return settings

    def supported_precisions(self, options: list[Precision], settings: Model) -> list[Precision]:
        if self._deepspeed and not (options := list(filter(self._deepspeed.allows, options))):
            raise InputError(
                f"{self._deepspeed.origin}: its `bf16` and `fp16` switches conflict with `model.precision` "
                f'{settings.precision} and `model.weights` {settings.weights}. Write "auto" for `enabled`.'
            )
        return options

    def start(self, model: nn.Module, config: Config, precision: Precision) -> Engine:
        if self._deepspeed:
            log.info("Starting DeepSpeed. The first time, it compiles for a minute or two.")
        return self._engine_class()(model, config, self.world, precision)

    @property
    def _uses_fsdp(self) -> bool:
        """Tensor parallelism uses that engine too."""
        parallel = self.config.parallel
        return (launcher.asks_for_fsdp() or parallel.fsdp or parallel.tensor > 1) and launcher.ranks() > 1

    def _engine_class(self) -> Callable[[nn.Module, Config, World, Precision], Engine]:
        if reference := self.config.train.engine:
            if self._deepspeed or self.shards_weights:
                raise InputError("`train.engine` takes the place of DeepSpeed, FSDP2 and a pipeline. Keep one.")
            return import_callable(reference, "engine", ["model", "config", "world", "precision"])
        if self.config.pipeline.stages > 1:
            return DoubleBufferedEngine if self.config.pipeline.schedule == "2bw" else PipelineEngine
        if self._uses_fsdp:
            from rlhf.training.engines.fsdp import FsdpEngine

            return FsdpEngine
        if self._deepspeed:
            from rlhf.training.engines.deepspeed import DeepSpeedEngine

            return partial(DeepSpeedEngine, settings=self._deepspeed)
        return TorchEngine

    def _check_tensor_parallel(self, model: PreTrainedConfig) -> None:
        width, text = self.config.parallel.tensor, text_config(model)
        keys = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
        sizes = [getattr(text, key, None) or 0 for key in keys]
        divides = all(size % width == 0 for size in sizes)
        needs = {
            f"{width} ranks or a multiple": self.world.size % width == 0,
            "a dense model on the fast path that docs/models.md lists for it": can_split(model),
            f"heads, key heads and an MLP whose sizes it divides, where these are {sizes}": divides,
        }
        require(f"parallel.tensor: {width}", needs)

    def _check_pipeline(self, model: PreTrainedConfig, allows_pipeline: bool) -> None:
        stages, settings = self.config.pipeline.stages, self.config.model
        has_ranks = self.world.size % stages == 0 and not self.manages_weights
        has_layers = can_split(model) and not model.sub_configs and model.num_hidden_layers >= stages
        needs = {
            "`rlhf sft`": allows_pipeline,
            f"{stages} ranks or a multiple, from configs/ddp.yaml": has_ranks,
            f"a dense, text-only model on the fast path, of {stages} layers or more": has_layers,
            "all layers to train": not settings.lora and settings.top_layers(1) is None,
        }
        require(f"pipeline.stages: {stages}", needs)
