"""Scores made-up samples, with no model."""

import kit
import torch

from reward_models.contract import Sample
from reward_models.reward_set import RewardSet, score
from rlhf.config.schema import Config
from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Prompt, Record
from rlhf.world import World

CHAT, WORLD = ChatFormat(kit.make_tokenizer()), World(torch.device("cpu"))


def sample(output, prompt="Why?", plain=False, **columns):
    record = Record([{"role": "user", "content": prompt}], columns=columns, plain=plain)
    return Sample(Prompt(CHAT.literal(prompt).ids, record), output, [*CHAT.literal(output).ids, 0], True)


def scores(samples, *rewards):
    """Each reward is a function or a spec, whose `function` may be one."""
    specs = [reward if isinstance(reward, dict) else {"function": reward} for reward in rewards]
    given = {f"given:{s['function'].__name__}": s["function"] for s in specs if callable(s.get("function"))}
    names = {function: name for name, function in given.items()}
    specs = [
        Config(rewards=[s | ({"function": names[s["function"]]} if s.get("function") in names else {})]).rewards[0]
        for s in specs
    ]
    return score(
        RewardSet(specs, CHAT, set(samples[0].prompt.record.columns), WORLD, given).rewards, samples, CHAT, WORLD
    )


def totals(samples, *rewards):
    return [result.total for result in scores(samples, *rewards)]
