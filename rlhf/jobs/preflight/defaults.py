"""Fills in the keys that the user left unset, from the model and the data. docs/config.md has the rules."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf.config.fields import AUTO
from rlhf.config.layers import Layer, Merged, flatten
from rlhf.config.rewards import RewardSettings
from rlhf.config.rewards.model import ModelReward, TokenizedReward
from rlhf.config.schema import VERIFIERS, Config, Optimizer
from rlhf.config.trainers import Trainer
from rlhf.config.validation import validate
from rlhf.data.corpus import Corpus
from rlhf.data.encoding import Encoder
from rlhf.data.examples import Examples
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.rendering import TYPED_CONTROL
from rlhf.errors import InputError
from rlhf.models.io.descriptions import Description, describe
from rlhf.models.structure import output_width
from rlhf.training.costs import Size
from rlhf.types import Json, Prompt, Purpose

log = logging.getLogger(__name__)

_PLAIN_TOKENS, _CHAT_TOKENS, _REASONING_TOKENS = 256, 1024, 4096  # of a response
_EPISODE_TOKENS = 4096
_AGENT_TOKENS, _AGENT_STEP_TOKENS = 16384, 1024  # of a conversation, and of what an agent adds between two replies
_AGENT_TURNS = 32  # frameworks stop themselves after 10 to 25
_AGENT_PROCESSES = 64
_DOCUMENT_TOKENS = 4096  # plain text is split into chunks, so longer ones would only cost memory
_ASSUMED_CONTEXT = 8192  # for a model with no context limit
_PROMPTS_TO_MEASURE = 256
_LARGE_MODEL = 1e9  # parameters
_VALUE_HEAD_RATE = 2e-3

# A resumed run takes these from its checkpoint: derived keys, and keys whose default changed between releases.
_KEPT = """sampling.max_prompt_tokens sampling.max_new_tokens sampling.max_episode_tokens sampling.stop train.max_tokens
    train.truncation_side train.export optimizer.lr optimizer.head_lr rl.lam rl.value_clip_range
    rl.scale_reward rl.mask_truncated""".split()  # noqa: SIM905
# The rewards stay unscaled if one of these `rl` keys is set, since its meaning depends on their size.
_IN_REWARD_UNITS = ("kl_coef", "clip_reward", "no_eos_penalty", "value_clip_range", "critic", "advantage")
_RESPONSE_LIMITS = ("sampling.max_new_tokens", "evaluation.max_new_tokens")


class Choice(NamedTuple):
    key: str
    value: Json
    reason: str
    is_derived: bool = True  # and not taken from a checkpoint


class Reader(NamedTuple):
    """A model whose context must fit every sampled or trained sequence."""

    name: str
    tokens: int
    reads_prompt: bool = True


@dataclass
class Defaults:
    """Each method fills in some keys of `config`, and notes why in `choices`."""

    config: Config
    description: Description
    chat: ChatFormat
    corpus: Corpus | None = None
    choices: list[Choice] = field(default_factory=list)

    def keep(self, stored: Config, data_rules: int) -> None:
        """Keeps the values that a resumed run was started with."""
        then, now = flatten(stored.model_dump()), flatten(self.config.model_dump())
        kept = {key: then[key] for key in _KEPT if self._is_unset(key) and then[key] != AUTO}
        if stored.train.truncation_side == "none" and any(
            then[key] != now[key] and not self._is_unset(key) for key in _RESPONSE_LIMITS
        ):
            kept.pop("sampling.max_prompt_tokens", None)  # it was derived from the old response limit
        for index, (old, new) in enumerate(zip(stored.datasets, self.config.datasets, strict=False)):
            if old.split_seed and "split_seed" not in new.model_fields_set:
                kept[f"datasets.{index}.split_seed"] = old.split_seed
        for index, (before, reward) in enumerate(zip(stored.rewards, self.config.rewards, strict=False)):
            # Release 0.1 gave every reward model an EOS after a truncated response.
            inherits = getattr(before, "append_eos", False) and "append_eos" not in reward.model_fields_set
            if isinstance(reward, TokenizedReward) and not reward.append_eos and (data_rules == 1 or inherits):
                kept[f"rewards.{index}.append_eos"] = True
            if isinstance(reward, ModelReward) and "max_tokens" not in reward.model_fields_set:
                # It also truncated a reward model's input, at the tokenizer's limit if that was lower.
                limit = getattr(before, "max_tokens", None) or (
                    _limit_in_release_1(reward) if data_rules == 1 else None
                )
                kept |= {f"rewards.{index}.max_tokens": limit} if limit else {}
        self._apply([Choice(key, value, "from the resumed run", is_derived=False) for key, value in kept.items()])
        self.choices = [choice for choice in self.choices if choice.value != now.get(choice.key)]

    def for_sampling(self, readers: Sequence[Reader] = (), tools: Sequence[Json] = ()) -> None:
        """Chooses the length limits of a prompt, a response and an episode, and the stop strings."""
        if agents := self.config.for_episodes("agent"):
            self._choose("sampling.max_turns", _AGENT_TURNS, "an agent may make many calls")
            if any(not isinstance(agent, str) or agent.startswith(VERIFIERS) for agent in agents):
                self._choose("sampling.max_environments", _AGENT_PROCESSES, "each rollout starts a program")
        settings = self.config.sampling
        context, holder = self._context([reader for reader in readers if reader.reads_prompt])
        if self.config.has_turns and (settings.max_episode_tokens or context) < context:
            context, holder = settings.max_episode_tokens or context, "`sampling.max_episode_tokens`"
        is_measured = AUTO in (settings.max_prompt_tokens, settings.max_new_tokens)
        prompts = self._prompts(tools, _PROMPTS_TO_MEASURE) if is_measured else []
        self._choose_side("sampling.max_prompt_tokens")
        if settings.max_new_tokens == AUTO:
            self._choose_response(prompts, context, holder, readers, tools)
        response = max(self.config.sampling.max_new_tokens, self.config.eval_sampling.max_new_tokens)
        prompt = max(map(len, prompts), default=0) if settings.max_prompt_tokens == AUTO else settings.max_prompt_tokens
        if self.config.has_turns and not settings.max_episode_tokens:
            # Memory is planned for an agent's entire limit, so room that its turns cannot use would only cost speed.
            for_agent = min(_AGENT_TOKENS, prompt + settings.max_turns * (response + _AGENT_STEP_TOKENS))
            usual = max(for_agent if agents else _EPISODE_TOKENS, 2 * (prompt + self.config.sampling.max_new_tokens))
            why = f"all of {holder}" if context < usual else "room for several turns"
            if settings.max_prompt_tokens == AUTO or settings.max_prompt_tokens < min(usual, context):
                self._apply([Choice("sampling.max_episode_tokens", min(usual, context), why)])
            context, holder = (context, holder) if context < usual else (usual, "an episode")
        if settings.max_prompt_tokens == AUTO and response >= context:
            raise InputError(
                f"A response of {response:,} tokens leaves no room for a prompt in {holder}. Lower `max_new_tokens`."
            )
        self._choose("sampling.max_prompt_tokens", context - response, f"what a response leaves of {holder}")
        if stops := getattr(self.description.generation_config, "stop_strings", None):
            self._choose("sampling.stop", stops, "from the model's generation config")

    def for_examples(self, is_plain_text: bool, readers: Sequence[Reader] = ()) -> None:
        """Chooses the length limit of a sequence that comes from the data."""
        context, holder = self._context(readers)
        self._choose_side("train.max_tokens")
        if is_plain_text and context > _DOCUMENT_TOKENS:
            self._choose("train.max_tokens", _DOCUMENT_TOKENS, "plain text is split into pieces of this length")
        self._choose("train.max_tokens", context, f"all of {holder}")

    def for_optimizer(self, trainer: Trainer) -> None:
        config = self.config
        if config.optimizer.lr == AUTO:
            is_large = trainer.maximizes_reward and Size.of(self.description.config, config.model).total >= _LARGE_MODEL
            rate, what = (1e-6, " of a model of 1B or more") if is_large else (1e-5, "")
            if config.model.lora:
                rate = (1e-5 if is_large else 1e-4) if trainer.maximizes_reward else 2e-4
            weights = "LoRA adapters" if config.model.lora else "the pretrained weights"
            self._choose("optimizer.lr", rate, f"for {weights}{what}")
        has_critic = trainer.samples and config.rl.objective.uses_critic
        if has_critic or trainer.trains_classifier:
            is_new = not (config.rl.critic if has_critic else self.description.is_classifier)
            # One step of Adam moves a linear head's output by up to the learning rate times its width.
            fast = float(f"{1e-3 * min(1, 512 / output_width(self.description.config)):.1e}")
            fast = _VALUE_HEAD_RATE if has_critic else fast  # the value head allows for the width itself
            if is_new and _suits_new_head(self.config.optimizer, fast):
                self._choose("optimizer.head_lr", fast, "the head is newly initialized")
            self._choose("optimizer.head_lr", None, "the head learns at the rate of the other weights")

    def for_mixed_rewards(self) -> None:
        self._choose("rl.scale_reward", "running", "for each data set, so that no reward drowns another")

    def for_critic(self, is_converted: bool) -> None:
        """`is_converted` is set if the run resumes from a linear critic, which relied on the policy's body to learn."""
        settings, optimizer = self.config.rl, self.config.optimizer
        if is_converted and optimizer.head_lr is None and _suits_new_head(optimizer, _VALUE_HEAD_RATE):
            self.choices = [choice for choice in self.choices if choice.key != "optimizer.head_lr"]
            self._apply([Choice("optimizer.head_lr", _VALUE_HEAD_RATE, "the checkpoint's critic gains new layers")])
        if keys := [key for key in _IN_REWARD_UNITS if key in settings.model_fields_set and getattr(settings, key)]:
            self._choose("rl.scale_reward", "none", f"`rl.{keys[0]}` is set, and depends on the reward's own units")
        self._choose("rl.scale_reward", "running", "so that the KL penalty weighs the same for any reward")

    def _choose_response(
        self, prompts: list[Prompt], context: int, holder: str, readers: Sequence[Reader], tools: Sequence[Json]
    ) -> None:
        settings, (tokens, why) = self.config.sampling, self._usual_response(prompts)
        for reader in readers:
            if reader.tokens < tokens and not reader.reads_prompt:
                tokens, why = reader.tokens, f"what {reader.name} reads"
        if settings.max_prompt_tokens != AUTO:
            room = context - settings.max_prompt_tokens
        elif tokens < context and sum(len(prompt) > context - tokens for prompt in prompts) <= len(prompts) / 20:
            room = tokens
        else:
            # Many prompts need the room, so the response limit shrinks, down to a quarter.
            longest = context - max(1, min(tokens, context) // 4)
            lengths = (min(len(prompt), longest) for prompt in self._prompts(tools, 2**31, longest))
            room = context - max(lengths, default=context // 2)
            room = min(room, context // 4) if self.config.has_turns else room
        if room < tokens:
            tokens, why = room, f"what the prompts leave of {holder}"
        least = max(1, settings.min_new_tokens, self.config.eval_sampling.min_new_tokens)
        self._choose("sampling.max_new_tokens", max(tokens, least), why if tokens >= least else "the least allowed")

    def _usual_response(self, prompts: Sequence[Prompt]) -> tuple[int, str]:
        if not self.chat.templated:
            return _PLAIN_TOKENS, "the model continues plain text"
        closing = self.chat.template.reasoning.closing
        ends = (self.chat.decode(prompt.ids[-32:], keep_special=True).rstrip() for prompt in prompts)
        # With reasoning switched off, a template closes the block before the reply starts.
        if self.chat.template.reasons and not (prompts and all(end.endswith(closing) for end in ends)):
            return _REASONING_TOKENS, "the chat template has a place for reasoning"
        return _CHAT_TOKENS, "the model answers in a chat format"

    def _prompts(self, tools: Sequence[Json], count: int, limit: int = 2**31) -> list[Prompt]:
        encoder = Encoder[Prompt](self.chat, "rl", limit, side="none", tools=tools)
        return list(self.corpus.sample(encoder, count)) if self.corpus else []

    def _context(self, readers: Sequence[Reader]) -> tuple[int, str]:
        """Returns the longest allowed sequence, and a description of what limits it."""
        own = self.description.context
        limits = [(own, f"the model's {own:,} positions") if own else (_ASSUMED_CONTEXT, "an assumed context")]
        return min(limits + [(reader.tokens, f"what {reader.name} reads") for reader in readers])

    def _choose_side(self, limit: str) -> None:
        if self._is_unset(limit):
            self._choose("train.truncation_side", "none", "no limit is set, so no message is cut")
        self._choose("train.truncation_side", "left", f"`{limit}` is set")

    def _is_unset(self, key: str) -> bool:
        name, _, inner = key.partition(".")
        section = getattr(self.config, name)
        return inner not in section.model_fields_set or getattr(section, inner) == AUTO

    def _choose(self, key: str, value: Json, reason: str) -> None:
        if self._is_unset(key):
            self._apply([Choice(key, value, reason)])

    def _apply(self, choices: Sequence[Choice]) -> None:
        merged = Merged()
        merged.add(Layer(self.config.model_dump(exclude_unset=True), "the run config"))
        for choice in choices:
            merged.set(choice.key, choice.value, f"the default of `{choice.key}`")
        self.config = validate(merged)
        self.choices += choices


def reward_readers(config: Config, rewards: Sequence[RewardSettings]) -> list[Reader]:
    """Another tokenizer may need more tokens for the same text, so a tenth of each context is kept free."""
    settings = config.sampling
    is_open = AUTO in (settings.max_prompt_tokens, settings.max_new_tokens) or (
        config.has_turns and not settings.max_episode_tokens
    )
    readers = []
    for spec in (spec for spec in rewards if isinstance(spec, ModelReward) and is_open):
        context = describe(spec.model, spec.tokenizer, spec.revision).context
        if not (limit := min(filter(None, [context, spec.max_tokens]), default=None)):
            continue
        name, reads_prompt = f"the reward model {spec.model}", spec.input != "output"
        if reads_prompt and spec.max_tokens:  # its prompt may then be truncated, down to half of the limit
            readers.append(Reader(name, limit // 2, False))
        else:
            readers.append(Reader(name, limit * 9 // 10, reads_prompt))
    return readers


def _suits_new_head(optimizer: Optimizer, rate: float) -> bool:
    return 0 < optimizer.lr < rate and optimizer.name != "sgd"


def _limit_in_release_1(reward: ModelReward) -> int | None:
    model = describe(reward.model, reward.tokenizer, reward.revision)
    return limit if (limit := min(model.tokenizer.model_max_length, model.context or 2**31)) < 2**31 else None


def report_choices(choices: Sequence[Choice]) -> None:
    for key, value, reason, _ in choices:
        log.info("Chose %s: %s (%s).", key, "null" if value is None else value, reason)


def report_tallies(corpus: Corpus, chat: ChatFormat, config: Config, purpose: Purpose) -> None:
    """Refuses data if much of it is too long or does not suit the chat format, unless the user opted in."""
    for tally in corpus.tallies:
        if tally.is_many(tally.too_long) and config.train.truncation_side == "none":
            fewer = "Lower `sampling.max_new_tokens`, use" if purpose == "rl" else "Use"
            raise InputError(
                f"{tally}. Over a fifth of it is too long. {fewer} a model with a longer context, or set "
                "`train.truncation_side: left` to cut long messages."
            )
        if tally.is_many(tally.incomplete):
            raise InputError(
                f"{tally}. That is over a fifth of it. Write those parts into the text of a user's message or of the "
                f"reply, use a model whose template has them, or set `model.chat_format: {chat.name}` to do without."
            )
        if 2 * tally.notes[TYPED_CONTROL] > tally.encoded and corpus.rules > 1 and not chat.is_chosen:
            raise InputError(
                f"{tally.path}: most records hold the model's control tokens. If you formatted the text yourself, set "
                f"`model.chat_format: raw`. To have them read as plain words, set `model.chat_format: {chat.name}`."
            )
        tally.report()


def report_shares(examples: Examples[Any]) -> None:
    if len(groups := examples.by_dataset()) > 1 or len(examples.pools) > 1:
        probabilities = examples.probabilities
        shares = (f"{name} {probabilities[own].sum():.1%} ({len(own):,} examples)" for name, own in groups.items())
        log.info("Shares of the draws: %s.", ", ".join(shares))


def stops_at_cuts(choices: Sequence[Choice], config: Config, chat: ChatFormat) -> bool:
    """Whether to stop if the first evaluation is mostly truncated: only for a chat model with a default limit."""
    is_derived = any(choice.key == "sampling.max_new_tokens" and choice.is_derived for choice in choices)
    return is_derived and chat.templated and not config.evaluation.max_new_tokens
