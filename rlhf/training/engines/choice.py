"""Which engine a run gets."""

from collections.abc import Callable
from functools import partial

from torch import nn

from rlhf.config import launcher
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.models.precision import Precision
from rlhf.plugins import import_callable
from rlhf.training.engines.base import Engine
from rlhf.training.engines.deepspeed_settings import DeepSpeedSettings
from rlhf.training.engines.double_buffered import DoubleBufferedEngine
from rlhf.training.engines.pipeline import PipelineEngine
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.world import World


def uses_fsdp(config: Config) -> bool:
    """Also for tensor parallelism alone."""
    return (launcher.asks_for_fsdp() or config.parallel.fsdp or config.parallel.tensor > 1) and launcher.ranks() > 1


def shares_weights(config: Config, deepspeed: DeepSpeedSettings | None) -> bool:
    return uses_fsdp(config) or config.pipeline.stages > 1 or bool(deepspeed and deepspeed.stage == 3)


def engine_class(
    config: Config, deepspeed: DeepSpeedSettings | None
) -> Callable[[nn.Module, Config, World, Precision], Engine]:
    if config.train.engine:
        if deepspeed or shares_weights(config, deepspeed):
            raise InputError("`train.engine` takes the place of DeepSpeed, FSDP2 and a pipeline. Keep one.")
        return import_callable(config.train.engine, "engine", ["model", "config", "world", "precision"])
    if config.pipeline.stages > 1:
        return DoubleBufferedEngine if config.pipeline.schedule == "2bw" else PipelineEngine
    if uses_fsdp(config):
        from rlhf.training.engines.fsdp import FsdpEngine

        return FsdpEngine
    if deepspeed:
        from rlhf.training.engines.deepspeed import DeepSpeedEngine

        return partial(DeepSpeedEngine, settings=deepspeed)
    return TorchEngine
