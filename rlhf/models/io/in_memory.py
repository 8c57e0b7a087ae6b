"""A model and a tokenizer that a Python caller has loaded. The run works on copies, and writes no temporary file."""

import copy
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema import GIVEN, Config, Model
from rlhf.errors import InputError
from rlhf.models.io.descriptions import Description, describe, load_tokenizer
from rlhf.models.io.streaming import merged_weights
from rlhf.models.structure import text_config
from rlhf.models.weights.tuning import merge_adapters
from rlhf.types import Json

log = logging.getLogger(__name__)


@dataclass
class InMemory:
    model: nn.Module | None
    tokenizer: PreTrainedTokenizerBase | None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and not (
            isinstance(self.tokenizer, PreTrainedTokenizerBase) and hasattr(self.tokenizer, "backend_tokenizer")
        ):
            raise InputError(
                f"`tokenizer` is a {type(self.tokenizer).__name__}. Pass a fast one, as `AutoTokenizer` loads, or "
                "give its name as `model.tokenizer` in the config."
            )
        if self.model is not None:
            self._check_model()

    @property
    def overrides(self) -> dict[str, Json]:
        """A config cannot hold an object, so it gets a marked name. The bare name would imply an unchanged model."""
        values: dict[str, Json] = {}
        if self.model is not None:
            values |= {"model.name": GIVEN + self._base.name_or_path, "model.revision": None}
        if self.tokenizer is not None:
            values["model.tokenizer"] = GIVEN + self.tokenizer.name_or_path
        return values

    def check(self, config: Config) -> None:
        if self.model is None:
            return
        if config.model.random_init:
            raise InputError("`model.random_init` would drop the weights of the given `model`. Set it to false.")
        if (lora := config.model.lora) and lora.export == "adapter":
            raise InputError(
                "An adapter needs a base that others can load, and the given `model` is only in memory. Use "
                "`model.lora.export: merged`, or save the model and give its folder as `model.name`."
            )
        if self._base is not self.model and not lora:
            log.warning(
                "The given model's adapters are merged into a copy, whose own weights train. To train adapters on "
                "top of it instead, set `model.lora`."
            )

    def describe(self, settings: Model) -> Description:
        assert settings.name
        if self.model is None:
            stored, tokenizer = describe(settings.name, revision=settings.revision), self._tokenizer(settings)
            return replace(stored, tokenizer=tokenizer, known_tokens=min(stored.known_tokens, len(tokenizer)))
        base, tokenizer = self._base, self._tokenizer(settings)
        config = type(base.config).from_dict(copy.deepcopy(base.config.to_dict()))
        config.architectures, config.dtype = [type(base).__name__], base.dtype
        known = min(len(tokenizer), text_config(config).vocab_size)
        description = Description(settings.name, settings.name, config, tokenizer, known, in_memory=self)
        description.generation_config = copy.deepcopy(
            getattr(base, "generation_config", None) or GenerationConfig.from_model_config(config)
        )
        return description

    def load(
        self, kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype | str, **options: bool
    ) -> tuple[PreTrainedModel, dict[str, set[str]]]:
        """Returns a fresh model of the class or Auto class `kind`, and transformers' loading report."""
        assert self.model is not None
        # Copy straight to the host, so that a GPU never holds two models.
        cast = dtype if isinstance(dtype, torch.dtype) else None
        copies = {
            id(weight): nn.Parameter(weight.detach().to("cpu", cast, copy=True)) for weight in self.model.parameters()
        }
        if self._base is self.model:
            tensors = self.model.state_dict(keep_vars=True).items()
            weights = {name: (copies[id(t)] if id(t) in copies else t.cpu().clone()).detach() for name, t in tensors}
        else:
            merged = merge_adapters(copy.deepcopy(self.model, copies).cpu())
            weights, config = merged.state_dict(), copy.deepcopy(config)
            if not getattr(merged.config, "tie_word_embeddings", True):
                config.tie_word_embeddings = text_config(config).tie_word_embeddings = False
        if family := getattr(kind, "_model_mapping", None):  # an Auto class reads only from a folder
            kind = family[type(config)]
            config = text_config(config) if kind.config_class is config.sub_configs.get("text_config") else config
        model, report = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, **options)
        model._weight_conversions = None  # so that the export uses the same weight names as this family's files
        return model, report

    def tensors(self) -> dict[str, Callable[[], torch.Tensor]]:
        """Returns a reader for each weight, by its name on disk."""
        return {name: tensor.detach for name, tensor in merged_weights(self._base)}

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of every byte, since a resumed run must notice even a small edit."""
        assert self.model is not None
        checksum = 0
        for tensor in self.model.state_dict().values():
            checksum = zlib.crc32(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"

    @property
    def _base(self) -> PreTrainedModel:
        return getattr(self.model, "get_base_model", lambda: self.model)()

    def _tokenizer(self, settings: Model) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            if not (name := settings.tokenizer or self._base.name_or_path):
                raise InputError("The given `model` was not loaded from anywhere, so pass its `tokenizer` too.")
            return load_tokenizer(name)
        tokenizer = copy.deepcopy(self.tokenizer)
        # The caller's last call may have left padding or truncation on.
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        return tokenizer

    def _check_model(self) -> None:
        base, name = self._base, type(self._base).__name__
        if not isinstance(base, PreTrainedModel) or not type(base).__module__.startswith(("transformers.", "rlhf.")):
            raise InputError(
                f"`model` is a {name}. Pass a model of one of transformers' own classes, or a peft model around one, "
                "with no other wrapper. A folder or a Hub id goes in the config, as `model.name`."
            )
        if getattr(base.config, "quantization_config", None) or any(weight.is_meta for weight in base.parameters()):
            raise InputError(
                "The given `model` is quantized or partly offloaded, so its weights cannot be copied. Load it "
                "plainly, or give its name as `model.name`."
            )
        if base is self.model and any(hasattr(module, "base_layer") for module in self._base.modules()):
            raise InputError("The given `model` has adapters inside it. Pass what `peft.get_peft_model` returned.")
        if base is not self.model and not hasattr(self.model, "merge_and_unload"):
            raise InputError("The given peft model has adapters that cannot be merged. Pass its base model.")
