"""`model.lora`, whose keys have peft's names."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf.config.fields import Count, Json, Natural, NonNegative, Positive, Section, Switch, Text, Texts
from rlhf.errors import InputError

_OWN_KEYS = ("r", "alpha", "target_modules", "export")
_REFUSED = {
    "lora_dropout": "dropout would give the trainer other log-probs than the sampler and the reference, and each rank "
    "count another update; set it to 0",
    "use_dora": "the sampler merges plain adapters, so it would differ from the trainer; set it to false",
    "bias": "the reference and any server keep the base's biases, and would differ from the trainer; set it to none",
    "lora_bias": "the sampler merges adapters without a bias, so it would differ from the trainer; set it to false",
}
# These describe a saved adapter, or follow from the model.
_NOT_SETTINGS = (
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("fan_in_fan_out", "task_type"),
)


class Lora(Section):
    r: Count = 8
    alpha: Positive = 16
    target_modules: Text | list[Text] = "all-linear"
    export: Literal["merged", "adapter"] = "merged"
    use_rslora: Switch = False
    rank_pattern: dict[str, Count] = Field(default={})
    alpha_pattern: dict[str, Positive] = Field(default={})
    exclude_modules: Text | list[Text] | None = None
    target_parameters: Texts | None = None
    layers_to_transform: Natural | list[Natural] | None = None
    modules_to_save: Texts | None = None
    init_lora_weights: Switch | Text = True
    # These are read so that a config for peft can be pasted. No run stores them.
    lora_alpha: Positive | None = Field(default=None, exclude=True)
    lora_dropout: NonNegative = Field(default=0.0, exclude=True)
    use_dora: Switch = Field(default=False, exclude=True)
    bias: Text = Field(default="none", exclude=True)
    lora_bias: Switch = Field(default=False, exclude=True)
    task_type: Text | None = Field(default=None, exclude=True)
    layers_pattern: Texts | None = Field(default=None, exclude=True)

    @property
    def other_settings(self) -> dict[str, Json]:
        """Those that are set, besides the rank, alpha, targets and export."""
        return self.model_dump(exclude=set(_OWN_KEYS), exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _with_one_alpha(cls, values: object) -> object:
        if not isinstance(values, dict) or values.get("lora_alpha") is None:
            return values
        if values.get("alpha", values["lora_alpha"]) != values["lora_alpha"]:
            raise ValueError("`alpha` and `lora_alpha` are one setting, and they differ; give only `alpha`")
        return {key: value for key, value in values.items() if key != "lora_alpha"} | {"alpha": values["lora_alpha"]}

    @model_validator(mode="after")
    def _trains_as_it_samples(self) -> Self:
        for key, reason in _REFUSED.items():
            if getattr(self, key) != Lora.model_fields[key].default:
                raise ValueError(f"`{key}` is refused, since {reason}")
        if self.init_lora_weights not in (True, "gaussian"):
            raise ValueError(
                "`init_lora_weights` must be true or gaussian, which leave the model as it was. The reference and any "
                "server keep the base's weights, so they would differ from the trainer"
            )
        if not all("experts." in name for name in self.target_parameters or ()):
            raise ValueError("`target_parameters` is for stacked experts; name other layers in `target_modules`")
        if self.modules_to_save and self.export == "adapter":
            raise ValueError("`modules_to_save` trains weights outside the adapter; use `export: merged`")
        patterns = (*self.rank_pattern, *self.alpha_pattern, self.exclude_modules, self.target_modules)
        for pattern in (each for each in patterns if isinstance(each, str)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
        return self


def lora_from_peft(config: Json) -> dict[str, Json]:
    """Returns a peft `LoraConfig` as overrides by dotted key."""
    if type(config).__name__ != "LoraConfig":
        raise InputError(f"`peft_config` is a {type(config).__name__}. Pass a `peft.LoraConfig`, or set `model.lora`.")
    given, defaults = config.to_dict(), type(config)().to_dict()
    values = {key: sorted(v) if isinstance(v, set) else v for key, v in given.items() if v != defaults.get(key)}
    if unknown := [key for key in values if key not in (*Lora.model_fields, *_NOT_SETTINGS)]:
        raise InputError(
            f"`peft_config` sets `{unknown[0]}`, which the sampler cannot follow. Leave it at its default."
        )
    values = {key: value for key, value in values.items() if key not in (*_NOT_SETTINGS, "lora_alpha")}
    values = {"r": config.r, "alpha": config.lora_alpha, "target_modules": "peft_default"} | values
    return {f"model.lora.{key}": value for key, value in values.items()}
