"""A run's rewards: built from its config, tested before anything expensive happens, and summed by weight."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from reward_models.classifier import ClassifierScorer, Renderer
from reward_models.code_tests import tests_in
from reward_models.contract import Outcome, Reward, RewardContext, Sample, Score, Turns, run_together
from reward_models.forms import cell
from reward_models.functions import FunctionScorer
from reward_models.judge import JudgeScorer
from reward_models.rules import passes_tests
from reward_models.totals import summed
from reward_models.triton import TritonScorer
from rlhf.config import schema
from rlhf.config.rewards import RewardSettings, reward_names
from rlhf.data.cache import cached
from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, Problems, RunError
from rlhf.types import Prompt
from rlhf.worker import Worker
from rlhf.world import World

_TRIAL_OUTPUTS = [" Yes, that is right.", " I think the answer is 42."]


class RewardSet:
    def __init__(
        self,
        specs: Sequence[RewardSettings],
        chat: ChatFormat,
        columns: Collection[str],
        world: World,
        given: Mapping[str, Callable[..., Any]] = {},
        has_environment: bool = False,
        all_specs: Sequence[RewardSettings] = (),
    ) -> None:
        """`given` has the functions passed in Python, and `all_specs` the rewards of all of the command's sets."""
        self.chat, self.world = chat, world
        self.rewards: list[Reward] = []
        problems = Problems()
        for spec, name in zip(specs, reward_names(specs), strict=True):
            context = RewardContext(name, chat, columns, given, has_environment, all_specs or specs)
            on_main = spec.runs_on_main
            with problems.collect():
                scorer = spec.scorer(context) if world.is_main or not on_main else None
                self.rewards.append(
                    Reward(name, scorer or _main_only, spec.weight, on_main, spec.timeout, watched=spec.use == "eval")
                )
        problems.raise_any()

    @property
    def classifiers(self) -> list[ClassifierScorer]:
        return [reward.scorer for reward in self.rewards if isinstance(reward.scorer, ClassifierScorer)]

    @property
    def _renderers(self) -> list[tuple[str, Renderer]]:
        kinds = ClassifierScorer, TritonScorer
        return [(each.name, each.scorer.render) for each in self.rewards if isinstance(each.scorer, kinds)]

    @property
    def reads_environments(self) -> bool:
        return any(
            isinstance(each.scorer, FunctionScorer) and "environments" in each.scorer.wanted for each in self.rewards
        )

    def try_out(
        self, prompts: Sequence[Prompt], classifiers: bool = False, turns: Sequence[Turns] = (), threaded: bool = False
    ) -> None:
        """Calls the classifiers, or else the other rewards, on real prompts with placeholder outputs."""
        if not prompts:
            return
        outputs = zip(prompts, itertools.cycle(_TRIAL_OUTPUTS))
        samples = [Sample(prompt, text, self.chat.literal(text).ids, False) for prompt, text in outputs]
        for index, (sample, own) in enumerate(zip(samples, turns, strict=False)):
            own = replace(own, messages=sample.completion, texts=[sample.output], lengths=[len(sample.output_ids)])
            samples[index] = replace(sample, turns=own)
        problems = Problems()
        for reward in self.rewards:
            if reward.scorer is not _main_only and isinstance(reward.scorer, ClassifierScorer) == classifiers:
                # A judge is not asked to compare unfinished text with a reference.
                samples = [replace(sample, finished=isinstance(reward.scorer, JudgeScorer)) for sample in samples]
                try:
                    if threaded and not reward.watched:
                        with closing(Worker("trial")) as worker:
                            worker.submit(partial(reward.per_token, samples, self.chat)).result()
                    else:
                        reward.per_token(samples, self.chat)
                except RunError as error:
                    problems.add(f"{error} This was a trial call, before training.")
        problems.raise_any()

    def check_records(self, prompts: Iterable[Prompt], key: str | None = None) -> None:
        """Checks up front that each reward model's chat template accepts every record, and that its tests can run.

        If `key` identifies the prompts, a successful check is cached.
        """
        for name, render in self._renderers:
            if render.uses_template:
                _check_template(name, render, prompts, key)
        for reward in self.rewards:
            if getattr(reward.scorer, "function", None) is passes_tests:
                _check_tests(reward.name, prompts, key)

    def check_lengths(self, episode: int, response: int, problems: Problems) -> None:
        """The longest `episode` must fit each reward model's context, unless its `max_tokens` allows truncation."""
        for name, render in self._renderers:
            needed = response if render.input == "output" else response + 1 if render.may_cut else episode
            if needed > render.limit:
                what = "a prompt and its response" if needed == episode else "a response alone"
                cuts = f", or set its `max_tokens: {render.limit}` to cut long prompts for it"
                problems.add(
                    f"The reward model `{name}` reads {render.limit:,} tokens, and {what} may have "
                    f"{episode if needed == episode else response:,}. Lower the limits under `sampling`"
                    f"{cuts if response < render.limit else ''}."
                )

    def load(self, memory: schema.Memory, prompts: Sequence[Prompt]) -> None:
        for classifier in self.classifiers:
            classifier.load(self.world.device, memory)
        self.try_out(prompts, classifiers=True)


def score(rewards: Sequence[Reward], samples: Sequence[Sample], chat: ChatFormat, world: World) -> list[Score]:
    """Scores this rank's samples, which may be none. Every rank must call this."""
    everything = world.collect(samples) if any(reward.on_main for reward in rewards) else []
    work = [(reward, (everything if world.is_main else []) if reward.on_main else samples) for reward in rewards]
    found = world.locally(lambda: _outcomes(work, chat))
    found = [world.share(world.gather(own)[0]) if r.on_main else own for r, own in zip(rewards, found, strict=True)]
    return [summed(rewards, [own[index] for own in found], sample) for index, sample in enumerate(samples)]


def _outcomes(work: Sequence[tuple[Reward, Sequence[Sample]]], chat: ChatFormat) -> list[list[Outcome]]:
    """No reward is asked about a rollout whose agent failed."""
    found = run_together([(reward, [each for each in batch if not each.failure]) for reward, batch in work], chat)
    return [
        [Outcome(None, {}, {}) if sample.failure else next(outcomes) for sample in batch]
        for (_, batch), outcomes in zip(work, map(iter, found), strict=True)
    ]


def _check_tests(name: str, prompts: Iterable[Prompt], key: str | None) -> None:
    def check(_: object) -> None:
        faults = []
        for prompt in prompts:
            try:
                tests_in(cell(Sample(prompt, "", [], True), "tests"))
            except ValueError as cause:
                faults.append(f"{prompt.record.where}: the reward `{name}` cannot use this record, since {cause}.")
        if faults:
            raise InputError(f"{faults[0]} Fix or remove such records; there are at least {len(faults):,}.")

    cached(lambda: [key, "tests"], check)


def _check_template(name: str, render: Renderer, prompts: Iterable[Prompt], key: str | None) -> None:
    def check(_: object) -> None:
        for prompt in prompts:
            try:
                render.check(Sample(prompt, _TRIAL_OUTPUTS[0], [], True))
            except LeftOut as cause:
                raise InputError(
                    f"{prompt.record.where}: the reward model `{name}` cannot read this record, since {cause}. "
                    "Fix or remove such records, or set the reward's `input` to pair or output."
                ) from None

    cached(lambda: [key, *render.chat.template.inputs()], check)


def _main_only(samples: Sequence[Sample]) -> None:
    raise InputError("A reward with `run_on: main` was called on another rank.")
