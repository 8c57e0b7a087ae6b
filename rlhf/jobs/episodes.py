"""Chooses what runs a config's episodes."""

from collections.abc import Collection, Mapping

from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus
from rlhf.data.encoding import Encoder
from rlhf.jobs.tasks import Tasks
from rlhf.rollout.episode_runner import EpisodeRunner
from rlhf.rollout.interaction import Interaction, tool_schemas
from rlhf.rollout.mixed_runner import MixedRunner
from rlhf.types import Json, Prompt


def episode_runner(
    config: Config, encoder: Encoder[Prompt], context: int | None, corpus: Corpus | None, given: Mapping[str, Json] = {}
) -> EpisodeRunner | None:
    """Returns None if each episode is a single turn."""
    tasks = Tasks(config, corpus)
    runners = [_runner(setup, encoder, context, tasks.columns(setup.datasets), given) for setup in tasks.setups]
    if len(runners) == 1:
        return runners[0]
    pairs = zip(tasks.setups, runners, strict=True)
    return MixedRunner(config, encoder, context, {str(s.name): own for setup, own in pairs for s in setup.datasets})


def longest_tools(config: Config, corpus: Corpus | None, given: Mapping[str, Json] = {}) -> list[Json]:
    """Returns the schemas of the data set whose tools take the most room in a prompt."""
    tasks = Tasks(config, corpus)
    found = (tool_schemas(setup, tasks.columns(setup.datasets), given) for setup in tasks.setups)
    return max(found, key=lambda schemas: len(str(schemas)))


def _runner(
    config: Config, encoder: Encoder[Prompt], context: int | None, columns: Collection[str], given: Mapping[str, Json]
) -> EpisodeRunner | None:
    if config.agent:
        from rlhf.rollout.agents.runner import AgentRunner  # other runs need not import an HTTP server

        return AgentRunner(config, encoder, context, columns, given)
    return Interaction(config, encoder, context, columns, given) if config.tools or config.environment else None
