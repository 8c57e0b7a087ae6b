"""A few responses, and a short way to score them."""

import kit
import torch

from reward_models.contract import Sample
from reward_models.reward_set import RewardSet, score
from rlhf.config import schema
from rlhf.config.schema import Config
from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Prompt, Record
from rlhf.world import World

CHAT, WORLD = ChatFormat(kit.make_tokenizer()), World(torch.device("cpu"))


def sample(prompt, output, **columns):
    record = Record([{"role": "user", "content": prompt}], columns=columns, plain=True)
    return Sample(Prompt([1], record), output, [*CHAT.literal(output).ids, 0], True)


SAMPLES = [
    sample("The film was", " wonderful and moving", Level=1),
    sample("It is", " dull", Level=2),
    sample("So", "", Level=3),
]


def scores(*specs, samples=SAMPLES, **functions):
    panel = RewardSet([Config(rewards=[spec]).rewards[0] for spec in specs], CHAT, {"Level"}, WORLD, functions)
    panel.load(schema.Memory(micro_batch_tokens=16), [samples[0].prompt])
    return score(panel.rewards, samples, CHAT, WORLD)


def totals(*specs, **options):
    return [result.total for result in scores(*specs, **options)]
