"""The allowlist of settings that may be sent to a model card or a tracker."""

import re
import typing
from pathlib import Path

from rlhf.config.layers import KeyPath, dotted
from rlhf.config.schema import Config
from rlhf.config.show import public_values
from rlhf.config.validation import types_at
from rlhf.types import Json

# Numbers, booleans and enums are always allowed. Of the keys that take free text, only these are.
_TEXTS = re.compile(
    r"(sampling|evaluation)\.stop|model\.(revision|added_tokens|lora\.target_modules)|train\.best_by|hub\.repo"
    r"|rewards\.(name|label|revision|judge_model|reference)|(rl\.ptx\.)?datasets\.(name|rewards|subset|split|revision|lang)"
)
_NAMES = re.compile(  # also allowed, but a local path is shortened to its last component
    r"output_dir|model\.(name|tokenizer|chat_template)|(rl\.ptx\.)?datasets\.path|rewards\.(function|model)"
    r"|(datasets\.)?(tools|environment|agent)|sampling\.sampler|rl\.(advantage|loss|critic)|distill\.teacher"
)


def shared_settings(config: Config) -> dict[str, Json]:
    return _allowed(public_values(config), ())


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII)) and not Path(name).exists()


def short_name(name: str) -> str:
    if "://" in name:
        return "a server"
    return name if is_hub_id(name) else Path(name).name


def _allowed(value: Json, path: KeyPath) -> Json:
    if isinstance(value, dict):
        return {key: _allowed(item, (*path, key)) for key, item in value.items() if _is_allowed((*path, key))}
    if isinstance(value, list):
        return [_allowed(item, (*path, 0)) for item in value]
    return short_name(value) if isinstance(value, str) and _NAMES.fullmatch(_key(path)) else value


def _is_allowed(path: KeyPath) -> bool:
    kinds = [*types_at(path), *types_at((*path, 0))]
    is_free_text = str in kinds or any(typing.get_origin(kind) is dict for kind in kinds)
    return not is_free_text or bool(_TEXTS.fullmatch(_key(path)) or _NAMES.fullmatch(_key(path)))


def _key(path: KeyPath) -> str:
    return dotted(tuple(part for part in path if isinstance(part, str)))
