"""The engine for DeepSpeed's ZeRO stages, started through Accelerate."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from deepspeed import utils as zero
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import groups
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from rlhf.config.schema import Config
from rlhf.errors import RunError, brief
from rlhf.models.structure import layer_stacks
from rlhf.models.weights.gathered import GatheredCopy
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import WEIGHT, Engine, LossArguments, LossModule, Piece, TensorReader
from rlhf.training.engines.deepspeed_settings import DeepSpeedSettings
from rlhf.training.optimizers import parameter_groups, torch_optimizer
from rlhf.world import World, is_sharded


def _accelerator(values: dict[str, Any], precision: Precision) -> Accelerator:
    AcceleratorState._reset_state()  # a script may train more than once
    # The launcher's own settings are already in `values`, and Accelerate refuses to see them twice.
    with patch_environment(ACCELERATE_CONFIG_DS_FIELDS="", ACCELERATE_USE_DEEPSPEED="true"):
        return Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=values, zero3_init_flag=False),
            mixed_precision=precision.name if precision.half_weights else "no",
            kwargs_handlers=[InitProcessGroupKwargs(backend=torch.distributed.get_backend())],
        )


class DeepSpeedEngine(Engine):
    def __init__(
        self, model: nn.Module, config: Config, world: World, precision: Precision, settings: DeepSpeedSettings
    ) -> None:
        super().__init__(model, config, world)
        self.stage, self.offloads = settings.stage, settings.offloads_optimizer
        accelerator = _accelerator(settings.resolved(config, precision, world.size), precision)
        # DeepSpeed's own copy of the group would time out after ten minutes, which one large save can take.
        groups._WORLD_GROUP = torch.distributed.new_group(timeout=timedelta(seconds=config.train.timeout))
        self.optimizer = self._make_optimizer(parameter_groups(model, self.settings))
        if self.stage == 3:
            # Each rank samples from an unsharded copy: that needs no lockstep, and is ten times faster.
            self._copy = GatheredCopy(model, self._fetch, precision.weight_dtype, world.device)
            self._all = dict(model.named_parameters())
            self._shard(accelerator.state.deepspeed_plugin.deepspeed_config, precision.weight_dtype)
        self.engine, _ = accelerator.prepare(LossModule(model), self.optimizer)
        unset_hf_deepspeed_config()  # else, after ZeRO-3, every later from_pretrained would load empty weights
        model.eval()
        running = (getattr(self.engine, "dp_world_size", None), getattr(self.engine, "zero_optimization_stage", int)())
        if running != (world.size, self.stage):
            raise RunError(f"Accelerate did not start ZeRO-{self.stage} on {world.size} ranks. Check its config file.")
        self.zero = self.engine.optimizer
        self._reset_moments()  # left to itself, DeepSpeed links only the first parameter group to its moments
        self.scaler = self.zero.loss_scaler if precision.name == "fp16" else None
        if self.scaler:
            self.scaler.raise_error_at_min_scale = False  # the guards roll back instead
            self._first_scale = self.scaler.cur_scale

    def describe(self) -> str:
        place = ", offloaded to the CPU" if self.offloads else ""
        stage, optimizer = self.engine.zero_optimization_stage(), type(self.zero.optimizer).__name__
        return f"DeepSpeed ZeRO-{stage} with {optimizer}{place}"

    def load(self, read: TensorReader, state: dict[str, Any]) -> None:
        super().load(read, state)
        if self.stage == 3:
            self.zero._partition_all_parameters()
            for sub_group in range(len(self.zero.fp16_groups)):
                self.zero._reassign_or_swap_out_partitioned_parameters(sub_group)
            self.zero._post_step([])
        else:
            self.zero.update_lp_params()

    def pieces(self) -> Iterator[Piece]:
        for kind in self._kinds():
            for name, parameter in self.parameters.items():
                if shard := self._local_shard(parameter, kind):
                    yield Piece(f"{kind}/{name}", self.shapes[name], *shard)

    def _shard(self, values: dict[str, Any], dtype: torch.dtype) -> None:
        """Shards one block at a time. DeepSpeed would first put the full model on the device."""
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.world.device)
        for module in (*(block for stack in layer_stacks(self.model) for block in stack), self.model):
            for weight in (weight for weight in module.parameters() if not is_sharded(weight)):
                weight.data = weight.data.to(self.world.device, dtype, copy=True)
            deepspeed.zero.Init(
                module, config_dict_or_path=values, dtype=dtype, data_parallel_group=groups._WORLD_GROUP
            )

    def _fetch(self, name: str) -> Tensor:
        with deepspeed.zero.GatheredParameters(shard := self._all[name]):
            return shard.data.clone()

    def _local_shard(self, parameter: Any, kind: str) -> tuple[int, Tensor] | None:
        """Returns the offset of this rank's shard in the flattened tensor, and the shard."""
        key = None if kind == WEIGHT else kind
        if self.stage == 3:
            shard, _ = self.zero._get_fp32_opt_state_partition(parameter, False, key)
            start = self.world.rank * len(shard)
            return start, shard.data[: max(0, parameter.ds_numel - start)]
        mapping = parameter._hp_mapping
        return mapping and (mapping.lp_fragment_address.start, mapping.get_hp_fragment(key).detach())

    def _make_optimizer(self, parameters: list[dict[str, Any]]) -> Any:
        settings = self.settings
        if not self.offloads or settings.name == "sgd":
            return torch_optimizer(parameters, settings)
        try:
            return DeepSpeedCPUAdam(
                parameters, betas=tuple(settings.betas), eps=settings.eps, adamw_mode=settings.name == "adamw"
            )
        except (RuntimeError, ImportError, OSError) as error:
            raise RunError(
                f"DeepSpeed could not build its CPU Adam ({brief(error)}). Run `ds_report` to see what it lacks, or "
                "remove `offload_optimizer` from the DeepSpeed file."
            ) from error

    def _backward(self, arguments: LossArguments, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(self.engine(*arguments), scale_wrt_gas=False)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def _update(self) -> float | None:
        if isinstance(self.optimizer, DeepSpeedCPUAdam):
            self._forget_beta_powers()
        self.engine.step()
        return None if self.zero.overflow else float(self.engine.get_global_grad_norm())

    def _forget_beta_powers(self) -> None:
        """CPU Adam keeps beta^step as a running product, which a resumed run would not match in the last bit.

        Updating a dummy at a distant step forces it to recompute the powers.
        """
        dummies = [torch.ones(1) for _ in range(4)]
        adam = self.optimizer
        adam.ds_opt_adam.adam_update(adam.opt_id, 2**30, 0.0, *self.settings.betas, 1.0, 0.0, True, *dummies)

    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if kind == WEIGHT:
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def _set(self, parameter: Any, kind: str, value: Tensor) -> None:
        if self.stage == 3 and (local := self._local_shard(parameter, kind)):
            # DeepSpeed's own setter fails on a parameter whose size the rank count does not divide.
            start, shard = local
            shard.copy_(value.flatten()[start:][: len(shard)])
        elif kind == WEIGHT:
            zero.safe_set_full_fp32_param(parameter, value)
        else:
            zero.safe_set_full_optimizer_state(parameter, value, kind)

    def _reset_moments(self) -> None:
        super()._reset_moments()
        if self.stage < 3:
            self.zero._lazy_init_hp_params_optimizer_state()

    def _optimized_tensors(self) -> list[Tensor]:
        return self.zero.fp32_partitioned_groups_flat if self.stage == 3 else self.zero.single_partition_of_fp32_groups

    def _scaler_state(self) -> dict[str, Any] | None:
        if not self.scaler:
            return None
        since = getattr(self.scaler, "cur_iter", 0) - getattr(self.scaler, "last_overflow_iter", -1) - 1
        return {"scale": self.scaler.cur_scale, "clean_steps": since}

    def _load_scaler(self, state: dict[str, Any] | None) -> None:
        if self.scaler:
            self.scaler.cur_scale = state["scale"] if state else self._first_scale
            self.scaler.cur_iter, self.scaler.last_overflow_iter = state["clean_steps"] if state else 0, -1
