"""Runs each data set's episodes with its own tools, environment or agent."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from reward_models.contract import Reward, Turns
from rlhf.config.schema import Config
from rlhf.data.encoding import Encoder
from rlhf.rollout.episode_runner import EpisodeRunner, roll_out
from rlhf.rollout.sampling import Sampler
from rlhf.rollout.transcript import Transcript
from rlhf.types import Prompt


class MixedRunner(EpisodeRunner):
    """The runners take turns on the sampler, each with all of its prompts."""

    def __init__(
        self, config: Config, encoder: Encoder[Prompt], context: int | None, runners: Mapping[str, EpisodeRunner | None]
    ) -> None:
        """`runners` holds each data set's runner, or None if its episodes are single turns."""
        tools = {name: runner.encoder.tools for name, runner in runners.items() if runner}
        super().__init__(config, replace(encoder, dataset_tools=tools), context)
        self.by_dataset, self.runners = runners, list(dict.fromkeys(filter(None, runners.values())))
        self.code = [code for runner in self.runners for code in runner.code]
        rewards: dict[str, Reward] = {}
        for name, runner in runners.items():
            for reward in runner.rewards if runner else ():
                earlier = rewards[reward.name].datasets if reward.name in rewards else None
                rewards[reward.name] = replace(reward, datasets=frozenset([*(earlier or ()), name]))
        self.rewards = list(rewards.values())

    def run(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> tuple[list[Transcript], float]:
        found, idle = dict[int, Transcript](), 0.0
        for runner, own in self._shares(prompts):
            done, seconds = roll_out(sampler, runner, [prompts[i] for i in own], [generators[i] for i in own], poll)
            found, idle = found | dict(zip(own, done, strict=True)), idle + seconds
        return [found[index] for index in range(len(prompts))], idle

    def try_out(self, prompts: Sequence[Prompt]) -> Sequence[Turns | None]:
        found: dict[int, Turns | None] = {}
        for runner, own in self._shares(prompts):
            found |= zip(own, runner.try_out([prompts[index] for index in own]), strict=True) if runner else ()
        return [found.get(index) for index in range(len(prompts))]

    def keep_environments(self, is_read: Callable[[str], bool], datasets: Collection[str]) -> None:
        for runner in self.runners:
            runner.keep_environments(is_read, [name for name in datasets if self.by_dataset[name] is runner])

    def release(self, environments: list[object] | None = None) -> None:
        for runner in self.runners:
            runner.release(environments)

    def close(self) -> None:
        for runner in self.runners:
            runner.close()

    def _shares(self, prompts: Sequence[Prompt]) -> Iterator[tuple[EpisodeRunner | None, list[int]]]:
        for runner in (None, *self.runners):
            if own := [index for index, each in enumerate(prompts) if self.by_dataset[each.record.dataset] is runner]:
                yield runner, own
