"""A run's rewards: built from its config, tested before anything expensive happens, and summed by weight."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from reward_models.classifier import ClassifierScorer, Renderer
from reward_models.code_tests import tests_in
from reward_models.contract import Outcome, Reward, RewardContext, Sample, Scope, Score, Turns, run_together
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
        scopes: Mapping[str, Scope] = {},
    ) -> None:
        """`given` has the functions passed in Python, and `all_specs` the rewards of all of the command's sets.

        A reward that is not in `scopes` scores all the data.
        """
        self.chat, self.world = chat, world
        self.rewards: list[Reward] = []
        problems = Problems()
        for spec, name in zip(specs, reward_names(specs), strict=True):
            scope, on_main = scopes.get(name, Scope(None, columns, has_environment)), spec.runs_on_main
            context = RewardContext(name, chat, scope.columns, given, scope.has_environment, all_specs or specs)
            with problems.collect():
                scorer = spec.scorer(context) if world.is_main or not on_main else None
                reward = Reward(name, scorer or _main_only, spec.weight, on_main, spec.timeout)
                self.rewards.append(replace(reward, watched=spec.use == "eval", datasets=scope.datasets))
        problems.raise_any()

    @property
    def classifiers(self) -> list[ClassifierScorer]:
        return [reward.scorer for reward in self.rewards if isinstance(reward.scorer, ClassifierScorer)]

    @property
    def _renderers(self) -> list[tuple[Reward, Renderer]]:
        kinds = ClassifierScorer, TritonScorer
        return [(each, each.scorer.render) for each in self.rewards if isinstance(each.scorer, kinds)]

    def reads_environments(self, dataset: str) -> bool:
        scorers = (reward.scorer for reward in self.rewards if reward.scores(dataset))
        return any(isinstance(scorer, FunctionScorer) and "environments" in scorer.wanted for scorer in scorers)

    def try_out(
        self,
        prompts: Sequence[Prompt],
        classifiers: bool = False,
        turns: Sequence[Turns | None] = (),
        threaded: bool = False,
    ) -> dict[str, set[str]]:
        """Calls the classifiers, or else the other rewards, on real prompts with placeholder outputs.

        Returns, for each reward that it called, the data sets in which that reward gave a score.
        """
        outputs = zip(prompts, itertools.cycle(_TRIAL_OUTPUTS))
        samples = [Sample(prompt, text, self.chat.literal(text).ids, False) for prompt, text in outputs]
        for index, (sample, own) in enumerate(zip(samples, turns, strict=False)):
            if own:
                lengths = [len(sample.output_ids)]
                own = replace(own, messages=sample.completion, texts=[sample.output], lengths=lengths)
                samples[index] = replace(sample, turns=own)
        problems, scored = Problems(), {}
        for reward in self.rewards:
            if reward.scorer is not _main_only and isinstance(reward.scorer, ClassifierScorer) == classifiers:
                # A judge is not asked to compare unfinished text with a reference.
                finished = isinstance(reward.scorer, JudgeScorer)
                batch = [replace(sample, finished=finished) for sample in samples if reward.scores(sample.dataset)]
                try:
                    if threaded and not reward.watched:
                        with closing(Worker("trial")) as worker:
                            found = worker.submit(partial(reward.per_token, batch, self.chat)).result()
                    else:
                        found = reward.per_token(batch, self.chat)
                    scored[reward.name] = {s.dataset for s, row in zip(batch, found, strict=True) if row is not None}
                except RunError as error:
                    problems.add(f"{error} This was a trial call, before training.")
        problems.raise_any()
        return scored

    def check_datasets(self, scored: Mapping[str, Collection[str]], columns: Mapping[str, Collection[str]]) -> None:
        """Refuses a data set in which every reward gave None in the trial, and lacks a column that it reads.

        `scored` is from `try_out`, and `columns` has each data set's own.
        """
        problems, everywhere = Problems(), {name.lower() for own in columns.values() for name in own}
        for dataset, own in columns.items():
            absent = everywhere - {name.lower() for name in own}
            lacking = [
                [name for name in getattr(reward.scorer, "wanted", ()) if name.lower() in absent]
                if dataset not in scored.get(reward.name, [dataset])
                else []
                for reward in self.rewards
                if reward.scores(dataset) and not reward.watched
            ]
            if lacking and all(lacking):
                problems.add(
                    f"No reward scores the data set `{dataset}`, which has no column `{lacking[0][0]}`. Map one with "
                    "`columns`, or give the data set its own `rewards`."
                )
        problems.raise_any()

    def check_records(self, prompts: Iterable[Prompt], key: str | None = None) -> None:
        """Checks up front that each reward model's chat template accepts every record, and that its tests can run.

        If `key` identifies the prompts, a successful check is cached.
        """

        def scored_by(reward: Reward) -> tuple[Iterable[Prompt], str | None]:
            own = (prompt for prompt in prompts if reward.scores(prompt.record.dataset))
            return own, key and f"{key} {reward.datasets and sorted(reward.datasets)}"

        for reward, render in self._renderers:
            if render.uses_template:
                _check_template(reward.name, render, *scored_by(reward))
        for reward in self.rewards:
            if getattr(reward.scorer, "function", None) is passes_tests:
                _check_tests(reward.name, *scored_by(reward))

    def check_lengths(self, episode: int, response: int, problems: Problems) -> None:
        """The longest `episode` must fit each reward model's context, unless its `max_tokens` allows truncation."""
        for reward, render in self._renderers:
            needed = response if render.input == "output" else response + 1 if render.may_cut else episode
            if needed > render.limit:
                what = "a prompt and its response" if needed == episode else "a response alone"
                cuts = f", or set its `max_tokens: {render.limit}` to cut long prompts for it"
                problems.add(
                    f"The reward model `{reward.name}` reads {render.limit:,} tokens, and {what} may have "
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
    """No reward is asked about another data set's rollout, or about one whose agent failed."""

    def is_asked(reward: Reward, sample: Sample) -> bool:
        return reward.scores(sample.dataset) and not sample.failure

    found = run_together([(reward, [s for s in batch if is_asked(reward, s)]) for reward, batch in work], chat)
    return [
        [next(outcomes) if is_asked(reward, sample) else Outcome(None, {}, {}) for sample in batch]
        for (reward, batch), outcomes in zip(work, map(iter, found), strict=True)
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
