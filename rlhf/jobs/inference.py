"""A finished model, ready to sample from."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rlhf.backends import backend_for
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.models.descriptions import describe
from rlhf.models.loading import as_language_model, cast_weights, check_family, load_language_model
from rlhf.models.precision import Precision
from rlhf.plugins import import_callable
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.sampling import Response, Sampler


class InferenceModel:
    """Made from the config and tokenizer alone. `load` must come before `respond`."""

    def __init__(self, name: str, config: Config, has_conversations: bool) -> None:
        model = config.model
        # A run's config pins the model that the run started from, not the others that it is compared with.
        pinned = (model.tokenizer, model.revision) if model.name in (None, name) else ()
        self.description = describe(name, *pinned)
        if self.description.is_classifier:
            raise InputError(f"{name} is a reward model, which cannot write text. Name a language model.")
        check_family(self.description, scores=False)
        self.chat = self.description.chat_format(
            model.chat_format, has_conversations, model.added_tokens, model.template_options
        )
        settings = config.sampling
        self.prompt_limit = min(
            settings.max_prompt_tokens, (self.description.context or 2**31) - settings.max_new_tokens
        )
        if self.prompt_limit < 1:
            raise InputError(f"{name} has {self.description.context} positions. Lower `max_new_tokens`.")
        kind: Callable[..., Sampler] = LocalSampler
        if settings.sampler:
            kind = import_callable(settings.sampler, "sampler", ["chat", "end_ids", "settings", "rows"])
        self.sampler = kind(self.chat, self.description.end_ids, settings, config.memory.decode_rows)
        self.precision = config.model.precision

    def load(self, device: torch.device, precision: Precision | None = None) -> None:
        on_gpu = backend_for(device).is_gpu and self.precision in ("bf16", "fp16")
        precision = precision or (Precision(self.precision, half_weights=True) if on_gpu else Precision("fp32"))
        model = load_language_model(self.description, precision.weight_dtype)
        cast_weights(model, precision.weight_dtype)
        self.model = as_language_model(model.to(device), precision)

    def respond(self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator]) -> list[Response]:
        self.sampler.load_weights(self.model, 0)
        return self.sampler.generate(prompts, generators, lambda: None)
