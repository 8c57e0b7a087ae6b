"""Reads the launcher's settings from its environment variables and its DeepSpeed file."""

import importlib
import json
import os
import re
from pathlib import Path

from rlhf.config.fields import Json
from rlhf.errors import InputError
from rlhf.text_files import open_text


def setting(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}")
    return None if value in ("none", "None") else value


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def asks_for_fsdp() -> bool:
    if setting("USE_FSDP") != "true":
        return False
    if os.environ.get("FSDP_VERSION") != "2" or os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true":
        raise InputError(
            "The launcher asks for FSDP of version 1, or with offloading, which are not supported. Use "
            "configs/fsdp2.yaml, or to offload configs/zero3_offload.yaml."
        )
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # else transformers gives the other ranks empty weights
    return True


def accumulation() -> int:
    """Returns the launcher's gradient accumulation steps. DeepSpeed's file wins, as it does in Accelerate."""
    file = setting("DEEPSPEED_CONFIG_FILE")
    stated = read_deepspeed_file(Path(file)).get("gradient_accumulation_steps") if file else None
    value = str(stated or setting("GRADIENT_ACCUMULATION_STEPS"))
    return max(1, int(value)) if value.isdecimal() else 1


def read_deepspeed_file(path: Path) -> dict[str, Json]:
    if not path.is_file():
        raise InputError(
            f"The DeepSpeed file {path} does not exist. Change `deepspeed_config_file` in the Accelerate config to "
            "where it is on this machine, or run `rlhf init` to write one."
        )
    with open_text(path) as file:
        try:
            values = json.load(file)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected a JSON object.")
    return cleaned(values)


def cleaned(value: Json) -> Json:
    """Unquotes switches and numbers, drops "auto", and updates the old `cpu_offload`."""
    if isinstance(value, list):
        return [cleaned(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", value.lower()):
        return json.loads(value.lower())
    if not isinstance(value, dict):
        return value
    result = {key.replace("bfloat16", "bf16"): cleaned(item) for key, item in value.items() if item != "auto"}
    if result.pop("cpu_offload", False):
        result.setdefault("offload_optimizer", {"device": "cpu"})
    return result


def device_prefers_half() -> bool:
    # Imported lazily and by name, so that checking a native config needs no machine-learning library.
    return importlib.import_module("rlhf.backends").backend_for().prefers_half
