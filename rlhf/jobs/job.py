"""A training job: the checks that need no weights, and what each trainer must add to them."""

import copy
import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Generic

from torch import nn

from rlhf.algorithms.base import Algorithm
from rlhf.config.fields import AUTO
from rlhf.config.schema import Config, Sampling
from rlhf.config.show import public_values
from rlhf.config.trainers import TRAINERS
from rlhf.data.corpus import Corpus
from rlhf.data.encoding import E, Encoder, sequences_of
from rlhf.data.examples import Examples
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, Problems
from rlhf.jobs.preflight import images, machine, model_checks, model_notices, sizes
from rlhf.jobs.preflight.defaults import Choice, Defaults, report_choices, report_shares, report_tallies
from rlhf.jobs.preflight.early_checks import Given, RunData, check_early
from rlhf.jobs.preflight.inputs import request_digest
from rlhf.jobs.preflight.memory_advice import advice
from rlhf.jobs.trainee import Trainee
from rlhf.models.io.chat_templates import ChatTemplate
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.models.io.descriptions import Description, chat_template_of, describe
from rlhf.models.io.loading import check_family, check_lora_targets
from rlhf.models.layers.layout import can_pack
from rlhf.models.structure import loads_without_wrapper
from rlhf.models.weights.precision import Precision
from rlhf.training import costs
from rlhf.training.checkpoints import resume
from rlhf.training.engines.base import Engine
from rlhf.training.engines.choice import EngineChoice
from rlhf.training.model_size import Size
from rlhf.training.signals import StopRequest
from rlhf.types import Ints, Json, Tokens
from rlhf.world import World

log = logging.getLogger(__name__)

_WEEK = 7 * 24 * 3600


class Job(ABC, Generic[E]):
    compares_distributions = False  # whether it computes a KL over the entire vocabulary
    extra_passes = 0.0  # forward passes for each trained token, outside the optimizer steps

    description: Description
    data: RunData
    chat: ChatFormat
    train: Examples[E]
    held_out: Examples[E]
    precisions: list[Precision]
    size: Size
    digest: str  # identifies the user's request; only rank 0 has it
    _chosen_memory: Sequence[str] = ()  # the keys that were `auto`

    def __init__(self, name: str, config: Config, world: World, given: Given | None = None) -> None:
        self.name, self.trainer = name, TRAINERS[name]
        self.config, self.world, self.given = config, world, given or Given()
        self.checkpoint: Checkpoint | None = None
        self.stop, self.engine_choice = StopRequest(), EngineChoice(config, world)
        self.choices: list[Choice] = []

    @property
    def corpus(self) -> Corpus:
        return self.data.corpus

    @property
    def max_tokens(self) -> int:
        """The longest sequence that the model will see."""
        return self.config.train.max_tokens

    @property
    def encoder(self) -> Encoder[E]:
        config, trainer = self.config, self.trainer
        side = config.train.truncation_side
        return Encoder(
            self.chat, trainer.purpose(config), self.max_tokens, config.rm.max_replies, side, trainer.trains_classifier
        )

    @property
    def stored_config(self) -> Config:
        """`memory` keys stay `auto`, since the next start may be on another device."""
        memory = self.config.memory.model_copy(update=dict.fromkeys(self._chosen_memory, AUTO))
        return self.given.paths.as_typed(self.config.model_copy(update={"memory": memory}))

    def own_code(self) -> list[Callable[..., Json]]:
        """The user's functions and classes that the result depends on."""
        return []

    @property
    def identity(self) -> dict[str, Json]:
        # Release 0.1 missed some of these details, such as aliases of `weight`, and its runs must still resume.
        details = {"datasets (reasoning, tools and weights)": self.corpus.detail_fingerprint}
        content: dict[str, Json] = {"datasets (content and split)": self.corpus.fingerprint}
        template = self.chat_template and zlib.crc32(ascii(self.chat_template.text).encode())
        content[resume.CHAT_TEMPLATE] = template and f"{template:08x}"
        return resume.identity(self.stored_config, self.name) | content | (details if self.corpus.rules > 1 else {})

    def stays_on_disk(self, description: Description) -> bool:
        """Whether a model's weights stay in their files until they are sharded across the ranks."""
        return self.engine_choice.shards_weights and can_pack(description.config)

    def chat_format_of(self, description: Description) -> ChatFormat:
        model = self.config.model
        options = model.added_tokens, model.template_options, self.chat_template
        return description.chat_format(model.chat_format, self.corpus.has_conversations, *options)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return chat_template_of(self.config.model) or (self.description.image_template() if self.has_images else None)

    @property
    def has_images(self) -> bool:
        """Whether the data has images, and the model sees them."""
        corpora = filter(None, [self.corpus, self.data.pretraining])
        return any(each.has_images for each in corpora) and bool(self.description.processor)

    @abstractmethod
    def build(self, trainee: Trainee) -> Algorithm:
        """Loads whatever else the method needs."""

    def starting_model(self, trainee: Trainee) -> nn.Module:
        """Returns the model as it was before training, for a rollback when there is no checkpoint."""
        return trainee.fresh_copy().trainable()

    def export_state(self, algorithm: Algorithm, engine: Engine) -> dict[str, Json]:
        """Returns what a checkpoint needs to load as a model without the data. Every rank must call this."""
        prompting: dict[str, Json] = {"chat_format": self.chat.name, "system": self.corpus.system}
        prompting |= {"chat_template": self.chat_template} if self.chat_template else {}  # its file may change or move
        prompting |= {"has_images": True} if self.has_images else {}
        return {"config": public_values(self.stored_config), "directory": self.given.paths.directory, **prompting}

    def finish(self, algorithm: Algorithm, engine: Engine) -> Callable[[nn.Module], None] | None:
        """Runs on all ranks after training. May return a last change for rank 0 to make to the exported model."""

    def evaluation_settings(self, algorithm: Algorithm) -> dict[str, Json]:
        """If a resume changes one of these, earlier scores no longer count. Every rank must call this."""
        count = algorithm.evaluated_examples or 0
        is_balanced = self.evaluated.for_evaluation(count) != list(range(count))
        return {"eval_size": f"{count}, balanced" if is_balanced else algorithm.evaluated_examples}

    @property
    def evaluated(self) -> Examples[E]:
        """The examples from which an evaluation takes its own."""
        return self.held_out

    @property
    def local_sampling(self) -> Sampling | None:
        """The settings of the built-in sampler, or None if this run does not use it."""
        return None

    def load_reward_models(self) -> None:
        """Loads and tests the reward models, so that their errors show before the large model loads."""

    def probe_texts(self) -> list[Ints]:
        """Real token sequences on which to measure the precision."""
        firsts = (sequences_of(example)[0] for example in self.train.first(64))
        return [(tokens := Tokens.of(list(each.ids), images=each.images)).ids[tokens.is_text] for each in firsts]

    def choose_lengths(self, defaults: Defaults) -> None:
        """Fills in the limits that the user left unset."""
        defaults.for_examples(is_plain_text=not self.corpus.has_conversations)

    def check_settings(self, problems: Problems) -> None:
        """Runs the trainer's checks that need only the config."""

    def check_method(self, problems: Problems) -> None:
        """Runs the trainer's own checks, after those of the chat format and the data have passed."""

    def check_examples(self) -> None:
        """Runs the trainer's checks of the tokenized data."""

    def estimate(self, setup: costs.Setup) -> costs.Estimate:
        estimate = costs.estimate_memory(self.config, self.size, setup, self.longest_example, samples=False)
        return self.with_vision(estimate, setup)

    def with_vision(self, estimate: costs.Estimate, setup: costs.Setup) -> costs.Estimate:
        if self.has_images:
            itemsize = setup.precision.weight_dtype.itemsize
            inputs = self.config, self.description, self.train, self.trainer.samples
            estimate.host["image features"] = images.feature_bytes(*inputs, itemsize)
            if self.engine_choice.shards_weights or loads_without_wrapper(self.description.config):
                estimate.resident["vision tower"] = self._tower_parameters * itemsize
        return estimate

    @cached_property
    def _tower_parameters(self) -> int:
        return images.tower_parameters(self.description)

    @property
    def longest_example(self) -> int:
        return max(self.train.longest)

    def preflight(self, data: RunData | None = None) -> None:
        """Reports problems together, on every rank, and writes only to the cache. `data` is from `check_early`."""
        # One host may have the tokens cached while another takes hours to tokenize, hence the long timeout.
        patient = World.join(_WEEK) if self.world.size > 1 else self.world
        self.data = data or patient.locally(lambda: check_early(self.name, self.config, self.given))
        problems = Problems()
        self.checkpoint = patient.on_main(lambda: self._find_checkpoint(problems))
        if self.checkpoint and self.checkpoint.data_rules != self.corpus.rules:  # this host cannot see the checkpoint
            self.data = check_early(self.name, self.config, self.given, self.checkpoint.data_rules)
        patient.each(lambda: self._describe(problems))
        filled = patient.on_main(lambda: self._fill_in_defaults(problems))
        self.config, self.choices = filled or (self.config, [])
        patient.each(lambda: self._check(problems, is_filled_in=bool(filled)))
        self.precisions = self.world.on_main(lambda: self.precisions)
        if self.checkpoint:
            self.description.resumed_tensors = tuple(self.checkpoint.state["tensors"])
        self.size = self._size_with(self.config)
        engine, on_gpu = self.engine_choice, self.world.backend.has_own_memory
        sharding = engine.sharding, engine.offloads_optimizer, engine.has_fp32_shards
        device_bytes = sizes.device_bytes(self.config, self.world)
        has_kernels = "linear_attention" in set(self.world.backend.paths) - set(self.config.fast_paths_off)
        self.setup = costs.Setup(self.world.size, on_gpu, self.precisions[0], *sharding, device_bytes, has_kernels)
        model_notices.report(self.config, self.description, self.size, self.world.backend, self.trainer.samples)
        self._choose_memory()
        start = self.description
        if self.stays_on_disk(start) and (start.is_adapter or start.trained) and self.world.size > 1:
            log.warning(
                "%s is an adapter or a checkpoint, so every rank loads it in full, which the estimate leaves out. For "
                "a large model, start from a merged export.",
                start.name,
            )
        saved = replace(self.size, trainable=self.size.trainable + self.critic_size)
        snapshot = costs.snapshot_bytes(self.config, saved, self.world.size, self.rounds)
        estimate = replace(self.estimate(self.setup), snapshot=snapshot)
        machine.report_memory(estimate, self.world, self.memory_advice)
        self.world.on_main(lambda: machine.check_disk(self.config, saved, self.rounds))

    def _size_with(self, config: Config) -> Size:
        return Size.of(self.description.config, config.model, has_head=not self.trainer.trains_classifier)

    def _estimate_with(self, size: Size, config: Config) -> costs.Estimate:
        other = copy.copy(self)
        other.config, other.size = config, size
        return other.estimate(self.setup)

    def _choose_memory(self) -> None:
        config, estimate = self.config, partial(self._estimate_with, self.size)
        memory = self.world.on_main(
            lambda: sizes.choose_memory(config, self.description.config, self.world, self.setup, estimate)
        )
        report_choices(list(sizes.explained(config, memory, self.name, self.setup)))
        self.config, self._chosen_memory = config.model_copy(update={"memory": memory}), sizes.open_keys(config)

    def memory_advice(self, ran_out: bool = False) -> str:
        known = {self.config.model.lora is None: self.size}

        def estimate(config: Config) -> costs.Estimate:
            if (trains_all := config.model.lora is None) not in known:
                known[trains_all] = self._size_with(config)
            return self._estimate_with(known[trains_all], config)

        can_quantize = not self.engine_choice.manages_weights and machine.is_quantizable(self.description.config)
        return advice(self.config, self.world, estimate, self.longest_example, can_quantize, ran_out)

    @property
    def critic_size(self) -> int:
        """The number of parameters in the critic."""
        return 0

    @property
    def rounds(self) -> int:
        settings = self.config.train
        return min(int(settings.epochs * len(self.train) / settings.batch_size) + 1, settings.max_steps or 2**62)

    def _find_checkpoint(self, problems: Problems) -> Checkpoint | None:
        with problems.collect():
            self.digest = request_digest(self.name, self.stored_config, self.corpus, self.own_code())
            if not self.given.functions:  # what a closure or an object holds cannot be compared
                self.config = resume.with_auto_resume(self.config, self.digest)
            return resume.starting_point(self.config)
        return None

    def _describe(self, problems: Problems) -> None:
        with problems.collect():
            self.config = self.engine_choice.read_launcher(self.config)
        config, settings = self.config, self.config.model
        self.check_settings(problems)
        with problems.collect():
            if self.given.in_memory:
                self.description = self.given.in_memory.describe(settings)
            else:
                self.description = describe(config.model_name, settings.tokenizer, settings.revision)
            self.description.see_as(settings)
            self._check_model(problems)
            self.engine_choice.check_model(self.description.config, self.trainer.allows_pipeline)
        if hasattr(self, "description"):
            with problems.collect():
                self.chat = self.chat_format_of(self.description)
                model_checks.check_chat_format(config, self.description, self.chat)

    def _fill_in_defaults(self, problems: Problems) -> tuple[Config, list[Choice]] | None:
        """Returns None if a problem prevents it."""
        if hasattr(self, "chat"):
            with problems.collect():
                check_family(self.description, self.trainer.trains_classifier)
                defaults = Defaults(self.config, self.description, self.chat, self.corpus)
                if self.checkpoint and (stored := self.checkpoint.stored_config):
                    defaults.keep(stored, self.checkpoint.data_rules)
                self.choose_lengths(defaults)
                defaults.for_optimizer(self.trainer)
                if self.trainer.samples and self.config.rl.objective.uses_critic:
                    defaults.for_critic(bool(self.checkpoint and self.checkpoint.has_linear_critic))
                return defaults.config, defaults.choices
        return None

    def _check(self, problems: Problems, is_filled_in: bool) -> None:
        config = self.config
        if is_filled_in and hasattr(self, "chat"):
            self._check_context(problems)
            with problems.collect():
                self.check_method(problems)
        if self.world.is_main:
            machine.check_output(config, problems)
            with problems.collect():
                if self.checkpoint and is_filled_in:
                    resume.check_identity(self.checkpoint, self.identity)
        with problems.collect():
            if is_filled_in:
                with problems.collect():
                    self.engine_choice.check_settings(config)
            self.precisions = machine.allowed_precisions(config, self.world, self.engine_choice, self.checkpoint)
        problems.raise_any()
        if not is_filled_in:  # rank 0 raises the reason
            return
        report_choices(self.choices)
        # The slow checks come last.
        self.engine_choice.check_with_library()
        self._tokenize()
        self.check_examples()

    def _check_model(self, problems: Problems) -> None:
        config, description, is_classifier = self.config, self.description, self.trainer.trains_classifier
        with problems.collect():
            check_family(description, is_classifier)
            if not self.checkpoint:
                check_lora_targets(description, config.model, is_classifier)
            machine.check_quantization(config, description.config, self.engine_choice)
        model_checks.check_model(config, description, is_classifier, self.world.is_main, problems)
        if config.model.train_vision:
            has_images = self.has_images or (bool(description.processor) and self.trainer.samples and config.has_turns)
            images.check_training(has_images, self.engine_choice.shards_weights or config.parallel.tensor > 1, problems)
        if self.has_images:
            images.check_settings(config, description, self.trainer.samples, problems)

    def _check_context(self, problems: Problems) -> None:
        description, settings = self.description, self.config.model
        if description.context and self.max_tokens > description.context:
            longer = self.config.eval_sampling.max_new_tokens > self.config.sampling.max_new_tokens
            keys = (
                f"`sampling.max_prompt_tokens` + `{'evaluation' if longer else 'sampling'}.max_new_tokens`"
                if self.trainer.samples
                else "`train.max_tokens`"
            )
            limit = "sampling.max_prompt_tokens" if self.trainer.samples else "train.max_tokens"
            problems.add(
                f"{keys} is {self.max_tokens}, but {settings.name} has {description.context} positions. Lower it, or "
                f"set `{limit}: auto`."
            )

    def _tokenize(self) -> None:
        self.train, self.held_out = self.corpus.split(self.encoder)
        # A resumed run keeps the examples that its scores are of.
        self.evaluated.is_balanced = not self.checkpoint or isinstance(self.checkpoint.evaluation.get("eval_size"), str)
        report_tallies(self.corpus, self.chat, self.config, self.trainer.purpose(self.config))
        if self.config.train.export == "best" and not self.held_out and not self.trainer.samples:
            raise InputError("`train.export` is best, but no data is held out to judge by. Set `val_split`.")
        if self.config.train.patience and not self.held_out and not self.trainer.samples:
            raise InputError("`train.patience` is set, but no data is held out to judge by. Set `val_split`.")
        if not self.train:
            raise InputError(
                "No data is left to train on: all of it is held out or left out. Check `use` and `val_split`, and the "
                f"counts: {'; '.join(map(str, self.corpus.tallies))}."
            )
        log.info(
            "%d examples to train on and %d %s, in the %s format.",
            len(self.train),
            len(self.held_out),
            "to evaluate on, some of them also trained on" if self.corpus.evaluates_on_training_data else "held out",
            self.chat.name,
        )
        report_shares(self.train)
