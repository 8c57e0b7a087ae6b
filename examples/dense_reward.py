"""A reward for each token, not each response: words that start with "s". Config keys can follow as flags."""

import sys

import rlhf
from rlhf.config.overrides import parse_flags


def alliteration(output_ids, tokenizer):
    return [[float(tokenizer.decode([token]).lower().startswith(" s")) for token in ids] for ids in output_ids]


config = {
    "output_dir": "runs/dense_reward",
    "overwrite": True,
    "model": {"name": "EleutherAI/pythia-14m"},
    "datasets": ["builtin:review_openers"],
    "sampling": {"max_new_tokens": 12},
    # Each token's reward is its own doing, so credit need not reach far back.
    "rl": {"iterations": 15, "rollouts": 32, "epochs": 2, "gamma": 0.5},
    "train": {"eval_size": 32, "checkpoint_every": 0},
    "optimizer": {"lr": 3e-5},
}
rlhf.train(config, rewards=alliteration, overrides=parse_flags(sys.argv[1:]))
