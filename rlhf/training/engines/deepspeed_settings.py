"""Reads the launcher's DeepSpeed settings and reconciles them with the run config, which states each size once."""

import copy
import logging
import os
import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from rlhf.config import launcher
from rlhf.config.layers import Layer, Merged, dotted, flatten
from rlhf.config.schema import Config
from rlhf.config.validation import validate
from rlhf.errors import InputError, Problems
from rlhf.models.weights.precision import Precision
from rlhf.world import World

log = logging.getLogger(__name__)

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "fusedadam": "adamw", "sgd": "sgd"}  # DeepSpeed's Adam is AdamW
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


@dataclass
class DeepSpeedSettings:
    values: dict[str, Any]  # with every "auto" left out
    origin: str

    @classmethod
    def find(cls, config: Config) -> Self | None:
        """None if neither the launcher nor the config asks for DeepSpeed."""
        if launcher.setting("USE_MEGATRON_LM") == "true":
            raise InputError("The launcher asks for MEGATRON_LM, which is not supported. Use a file of `rlhf init`.")
        launched, file = launcher.setting("USE_DEEPSPEED") == "true", launcher.setting("DEEPSPEED_CONFIG_FILE")
        if not launched and not config.train.deepspeed:
            return None
        if file and config.train.deepspeed and Path(file).resolve() != Path(config.train.deepspeed).resolve():
            raise InputError(f"The launcher names {file} and `train.deepspeed` {config.train.deepspeed}. Keep one.")
        if path := file or config.train.deepspeed:
            return cls(launcher.read_deepspeed_file(Path(path)), path)
        zero = {"stage": launcher.setting("DEEPSPEED_ZERO_STAGE") or 2}
        offloads = {
            f"offload_{part}": launcher.setting(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")
            for part in ("optimizer", "param")
        }
        values = {
            "zero_optimization": zero | {key: {"device": device} for key, device in offloads.items() if device},
            "gradient_clipping": launcher.setting("GRADIENT_CLIPPING") or "auto",
        }
        return cls(launcher.cleaned(values), "The launcher's DeepSpeed settings")

    @property
    def stage(self) -> int:
        return self._flat.get("zero_optimization.stage", 0)

    @property
    def offloads_optimizer(self) -> bool:
        return self._flat.get("zero_optimization.offload_optimizer.device", "none") != "none"

    @property
    def precision(self) -> str | None:
        """The 16-bit dtype that the file switches on, if any."""
        return next((name for name in ("bf16", "fp16") if self._flat.get(f"{name}.enabled")), None)

    def allows(self, precision: Precision) -> bool:
        if precision.half_weights:
            return self._flat.get(f"{precision.name}.enabled", not self.precision)
        return not self.precision

    def fill_in(self, config: Config, world: World) -> Config:
        """Returns the config, with the file's values for the keys that the config leaves at their defaults."""
        if self.precision == "fp16" and not world.backend.prefers_half:
            log.warning("%s switches on fp16, which DeepSpeed cannot run on a CPU, so that is ignored.", self.origin)
            del self.values["fp16"]["enabled"]
        merged = Merged()
        merged.add(Layer(config.model_dump(exclude_unset=True), "the run config"))
        for key, theirs, name, _ in self._shared_settings(config, world.size):
            if tuple(name.split(".")) not in merged.sources and "must divide" not in str(theirs):
                merged.set(name, (theirs or None) if key == "gradient_clipping" else theirs, f"{self.origin}: `{key}`")
        return validate(merged)

    def check(self, config: Config, world: World) -> None:
        problems = Problems()
        if "LOCAL_RANK" not in os.environ:
            problems.add(
                "DeepSpeed needs a launcher. Start the run with `accelerate launch`, or unset `train.deepspeed`."
            )
        if not find_spec("deepspeed"):
            problems.add("DeepSpeed is not installed; it runs on Linux only. Run `rlhf` with no launcher instead.")
        if self.stage not in (1, 2, 3):
            problems.add(
                f"{self.origin}: `zero_optimization.stage` is {self.stage!r}. Use 1, 2 or 3, or configs/ddp.yaml."
            )
        if "nvme" in self._flat.values():
            problems.add(f"{self.origin}: offloading to NVMe is not supported. Use the device `cpu`.")
        if self.offloads_optimizer or not world.backend.has_own_memory:
            with problems.collect():
                _check_compiler()
        for key, theirs, name, ours in self._shared_settings(config, world.size):
            if theirs != ours:
                problems.add(
                    f"{self.origin}: `{key}` is {theirs}, but `{name}` is {ours}. "
                    'Make them agree, or write "auto" in the DeepSpeed file.'
                )
        problems.raise_any()

    def resolved(self, config: Config, precision: Precision, ranks: int) -> dict[str, Any]:
        """Returns DeepSpeed's config. Its batch sizes are nominal, since our engine splits batches and times steps."""
        values = {
            key: value for key, value in copy.deepcopy(self.values).items() if key not in ("optimizer", "scheduler")
        }
        for name in ("bf16", "fp16"):
            values.setdefault(name, {})["enabled"] = precision.half_weights and precision.name == name
        # The guards treat any overflow that does not lower the scale as a fault. Inputs are ids, so need no cast.
        values["fp16"] |= {"hysteresis": 1, "auto_cast": False}
        values["bf16"]["check_grad_overflow"] = True
        values["zero_optimization"].setdefault("reduce_bucket_size", 2**25)
        return values | {
            # With 1, ZeRO's offload would not accumulate at all.
            **dict(zip(_BATCH_KEYS, (2 * ranks, 1, 2), strict=True)),
            "gradient_clipping": config.optimizer.max_grad_norm or 0.0,
            # The engine builds CPU Adam itself. Accelerate's conversion would turn it from AdamW into plain Adam.
            "zero_force_ds_cpu_optimizer": False,
        }

    def check_keys(self) -> None:
        """Validates the ZeRO keys, which DeepSpeed would do only after the weights load. The import takes seconds."""
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        try:
            DeepSpeedZeroConfig(**self.values["zero_optimization"])
        except ValidationError as invalid:
            causes = (f"`zero_optimization.{dotted(error['loc'])}`: {error['msg']}" for error in invalid.errors())
            raise InputError(f"{self.origin}: {'; '.join(causes)}.") from None

    @property
    def _flat(self) -> dict[str, Any]:
        return flatten(self.values)

    def _shared_settings(self, config: Config, ranks: int) -> list[tuple[str, Any, str, Any]]:
        """Lists the settings that both state, as (file's key, file's value, config's key, config's value)."""
        flat, optimizer, size = self._flat, config.optimizer, config.train.batch_size
        if kind := flat.get("optimizer.type"):
            flat["optimizer.type"] = _OPTIMIZERS.get(str(kind).lower(), kind)
        if kind := flat.get("scheduler.type"):
            flat["scheduler.type"] = _SCHEDULES.get(kind, kind)
        micro, accumulation = (flat.get(key) for key in _BATCH_KEYS[1:])
        product = f"{_BATCH_KEYS[1]} x {_BATCH_KEYS[2]} x {ranks} ranks"
        if isinstance(micro, int) and isinstance(accumulation, int):
            flat[product] = micro * accumulation * ranks
        elif (factor := micro if accumulation is None else accumulation) is not None and not _divides(
            factor, ranks, size
        ):
            product = f"{_BATCH_KEYS[1 if accumulation is None else 2]} x {ranks} ranks"
            flat[product] = f"{factor} x {ranks}, which must divide the batch"
        shared = {
            "train_batch_size": ("train.batch_size", size),
            product: ("train.batch_size", size),
            "gradient_clipping": ("optimizer.max_grad_norm", optimizer.max_grad_norm or 0),
            "optimizer.type": ("optimizer.name", optimizer.name),
            "scheduler.type": ("optimizer.schedule", optimizer.schedule),
            "scheduler.params.warmup_max_lr": ("optimizer.lr", optimizer.lr),
            "scheduler.params.warmup_num_steps": ("optimizer.warmup_steps", optimizer.warmup_steps),
            "scheduler.params.total_num_steps": ("optimizer.schedule_steps", optimizer.schedule_steps),
            **{
                f"optimizer.params.{key}": (f"optimizer.{key}", getattr(optimizer, key))
                for key in ("lr", "betas", "eps", "weight_decay")
            },
        }
        return [(key, flat[key], *ours) for key, ours in shared.items() if key in flat]


def _divides(factor: Any, ranks: int, batch: int) -> bool:
    """Whether the remaining batch setting, which is derived from the others, is a positive integer."""
    return isinstance(factor, int) and factor >= 1 and (factor == 1 or batch % (factor * ranks) == 0)


def _check_compiler() -> None:
    # pip puts ninja beside Python, which is not on the PATH unless the environment was activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.environ.get("PATH", "") + os.pathsep + str(Path(sys.executable).parent)
    if missing := [tool for tool in (os.environ.get("CXX", "c++").split()[0], "ninja") if not shutil.which(tool)]:
        raise InputError(
            f"DeepSpeed compiles its CPU Adam on first use, but {' and '.join(missing)} is not on the PATH. Install "
            "g++ and ninja, or run `rlhf` with no launcher, which needs neither."
        )
