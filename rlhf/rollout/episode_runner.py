"""The interface of what runs episodes of several turns: tools and an environment, or an agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import numpy as np

from reward_models.contract import Reward, Turns
from rlhf.config.schema import Config
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import Seq2SeqFormat
from rlhf.errors import InputError
from rlhf.rollout.sampling import Sampler
from rlhf.rollout.transcript import Transcript
from rlhf.types import Json, Prompt


class EpisodeRunner(ABC):
    rewards: Sequence[Reward] = ()  # those that it gives itself
    code: Sequence[Callable[..., Json]] = ()  # the user's code that gives them
    keeps_environments = False  # a reward reads the instances, which must then not be reset until it has

    def __init__(self, config: Config, encoder: Encoder[Prompt], context: int | None) -> None:
        self.settings, self.encoder, self.chat = config.sampling, encoder, encoder.chat
        self.max_tokens, self.lockstep = (
            self.settings.max_episode_tokens or context or 2**31,
            config.train.deterministic,
        )
        if self.max_tokens > (context or self.max_tokens):
            raise InputError(f"`sampling.max_episode_tokens` is above the model's {context} positions. Lower it.")
        if isinstance(self.chat, Seq2SeqFormat):
            raise InputError("An encoder-decoder model takes one turn. Remove `tools`, `environment` and `agent`.")

    @abstractmethod
    def run(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> tuple[list[Transcript], float]:
        """Returns the transcripts, and the seconds that the sampler spent idle."""

    def try_out(self, prompts: Sequence[Prompt]) -> Sequence[Turns | None]:
        """Checks what can be checked before any weights load. Returns a record of each prompt, for trial rewards."""
        return [Turns() for _ in prompts]

    def keep_environments(self, is_read: Callable[[str], bool], datasets: Collection[str]) -> None:
        """`is_read` says whether a reward reads the environments of one of the `datasets`."""
        self.keeps_environments = any(map(is_read, datasets))

    def release(self, environments: list[object] | None = None) -> None:
        """Frees these instances, or all if None, for reuse after the rewards have read them."""
        return

    def close(self) -> None:
        """Stops whatever it started. A later `run` starts that again."""
        return


def roll_out(
    sampler: Sampler,
    runner: EpisodeRunner | None,
    prompts: Sequence[Prompt],
    generators: Sequence[np.random.Generator],
    poll: Callable[[], None] = lambda: None,
) -> tuple[list[Transcript], float]:
    """Like `EpisodeRunner.run`, but without a `runner` each episode is a single turn."""
    if not prompts:
        return [], 0.0
    if runner:
        return runner.run(sampler, prompts, generators, poll)
    responses = sampler.respond(prompts, generators, poll)
    return [Transcript([turn], turn.as_sample(prompt)) for prompt, turn in zip(prompts, responses, strict=True)], 0.0
