"""Chooses what runs a config's episodes."""

from collections.abc import Collection, Mapping

from rlhf.config.schema import Config
from rlhf.data.encoding import Encoder
from rlhf.rollout.episode_runner import EpisodeRunner
from rlhf.rollout.interaction import Interaction
from rlhf.types import Json, Prompt


def episode_runner(
    config: Config,
    encoder: Encoder[Prompt],
    context: int | None,
    columns: Collection[str],
    given: Mapping[str, Json] = {},
) -> EpisodeRunner | None:
    """Returns None if each episode is a single turn."""
    if config.agent:
        from rlhf.rollout.agents.runner import AgentRunner  # other runs need not import an HTTP server

        return AgentRunner(config, encoder, context, columns, given)
    return Interaction(config, encoder, context, columns, given) if config.has_turns else None
