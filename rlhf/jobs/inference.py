"""A finished model, ready to sample from."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rlhf.algorithms.rl.dead_ends import AgentFailures
from rlhf.backends import backend_for
from rlhf.config.rewards import RewardSettings
from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus
from rlhf.data.encoding import Encoder
from rlhf.errors import InputError
from rlhf.jobs.episodes import episode_runner, longest_tools
from rlhf.jobs.preflight.defaults import Defaults, reward_readers
from rlhf.jobs.preflight.sizes import fastest_memory
from rlhf.models.io.descriptions import chat_template_of, describe
from rlhf.models.io.frozen_precision import frozen_options, probe_texts, stored_dtype
from rlhf.models.io.loading import as_language_model, cast_weights, check_family, load_language_model
from rlhf.models.weights.precision import FP32, Precision, choose, error_of, logprobs_reader
from rlhf.plugins import import_callable
from rlhf.rollout.episode_runner import roll_out
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.sampling import Sampler
from rlhf.rollout.transcript import Transcript
from rlhf.types import Prompt, Tokens


class InferenceModel:
    """Built from the config and tokenizer alone. Call `load` before sampling."""

    def __init__(
        self, name: str, config: Config, corpus: Corpus | None = None, rewards: Sequence[RewardSettings] = ()
    ) -> None:
        """`corpus` holds the prompts, and `rewards` will read the responses. Both affect the default limits."""
        model = config.model
        # A run's config pins the model that the run started from, not the others that it is compared with.
        pinned = (model.tokenizer, model.revision) if model.name in (None, name) else ()
        self.description = describe(name, *pinned)
        if self.description.is_classifier:
            raise InputError(f"{name} is a reward model, which cannot write text. Name a language model.")
        check_family(self.description, scores=False)
        self.description.image_options, self.has_images = model.image_options, bool(corpus and corpus.has_images)
        template = chat_template_of(model) if pinned else None
        if self.has_images or not corpus:  # in a chat, an image may come at any time
            template = template or self.description.image_template()
        options = model.added_tokens, model.template_options, template
        self.chat = self.description.chat_format(model.chat_format, bool(corpus and corpus.has_conversations), *options)
        defaults = Defaults(config, self.description, self.chat, corpus)
        defaults.for_sampling(reward_readers(config, rewards), longest_tools(config, corpus))
        memory = fastest_memory(config, self.description.config)
        self.config = config = defaults.config.model_copy(update={"memory": memory})
        self.choices = defaults.choices
        settings = config.sampling.model_copy(update={"server": [], "server_weights": "auto"})  # sample locally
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
        self.encoder = Encoder[Prompt](self.chat, "rl", self.prompt_limit, side=config.train.truncation_side)
        self.interaction = episode_runner(config, self.encoder, self.description.context, corpus)
        self.encoder = self.interaction.encoder if self.interaction else self.encoder
        self._failures = AgentFailures()

    def load(self, device: torch.device, precision: Precision | None = None) -> None:
        backend = backend_for(device)
        for name in set(self.config.fast_paths_off).intersection(backend.paths):
            backend.switch_off(name)
        if precision:
            model = load_language_model(self.description, precision.weight_dtype).to(device)
        else:
            options = frozen_options(self.precision, device) if backend.prefers_half else [FP32]
            model = load_language_model(self.description, stored_dtype(self.description, options)).to(device)
            texts = probe_texts(self.chat)
            read = logprobs_reader([Tokens.of(ids[:1], ids[1 : self.description.context]) for ids in texts])
            with backend.only():  # so that nothing is compiled for a precision that is not chosen
                precision = choose(
                    options, lambda option: error_of(option, model, as_language_model, read), "nats a token"
                )
        cast_weights(model, precision.weight_dtype)
        self.model = as_language_model(model, precision)
        if tower := self.description.tower:
            tower.adopt(model)

    def roll_out(self, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator]) -> list[Transcript]:
        """Samples one episode for each prompt, with the config's tools, environment or agent."""
        self.sampler.load_weights(self.model, 0)
        transcripts, _ = roll_out(self.sampler, self.interaction, prompts, generators)
        self._failures.check([transcript.sample for transcript in transcripts])
        return transcripts

    def release_environments(self) -> None:
        """Call this once all of the rollouts are scored."""
        if self.interaction:
            self.interaction.release()
