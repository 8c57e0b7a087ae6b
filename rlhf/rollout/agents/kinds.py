"""Builds the kind of agent that a config names."""

from collections.abc import Collection, Mapping

from rlhf.config.schema import VERIFIERS, AgentCommand, Config
from rlhf.plugins import import_named
from rlhf.rollout.agents.base import Agent
from rlhf.rollout.agents.commands import CommandAgent
from rlhf.rollout.agents.functions import FunctionAgent
from rlhf.rollout.agents.verifiers import VerifiersAgent
from rlhf.types import Json


def import_agent(config: Config, columns: Collection[str], given: Mapping[str, Json]) -> Agent:
    if isinstance(agent := config.agent, AgentCommand):
        return CommandAgent(agent.command)
    assert agent
    if agent.startswith(VERIFIERS):
        return VerifiersAgent(config)
    return FunctionAgent(agent, given.get(agent) or import_named(agent, "agent"), columns)
