"""Which engine a run gets."""

from collections.abc import Callable
from functools import partial

from torch import nn

from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.models.precision import Precision
from rlhf.plugins import import_callable
from rlhf.training.engines.base import Engine
from rlhf.training.engines.deepspeed_settings import DeepSpeedSettings
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.world import World


def engine_class(
    config: Config, deepspeed: DeepSpeedSettings | None
) -> Callable[[nn.Module, Config, World, Precision], Engine]:
    if config.train.engine:
        if deepspeed or config.pipeline.stages > 1:
            raise InputError("`train.engine` takes the place of DeepSpeed and of a pipeline. Keep one.")
        return import_callable(config.train.engine, "engine", ["model", "config", "world", "precision"])
    if config.pipeline.stages > 1:
        from rlhf.training.engines.pipeline import PipelineEngine

        return PipelineEngine
    if deepspeed:
        from rlhf.training.engines.deepspeed import DeepSpeedEngine

        return partial(DeepSpeedEngine, settings=deepspeed)
    return TorchEngine
