"""A model with random weights learns the shortest way to node "a" on a small graph, through trlx's interface."""

import tempfile

from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, PreTrainedTokenizerFast

from rlhf import trlx
from rlhf.trlx.data.default_configs import default_ppo_config

EDGES = {"b": "ace", "c": "bdf", "d": "cgh", "e": "bfi", "f": "ceg", "g": "dfj", "h": "dj", "i": "ej", "j": "ghi"}
EOS = "<eos>"


def distance(node):
    frontier, steps = {node}, 0
    while "a" not in frontier:
        frontier, steps = {after for before in frontier for after in EDGES[before]}, steps + 1
    return steps


def follow(start, moves):
    """Where the walk stands when it reaches "a" or leaves the graph's edges, and the steps that it took."""
    node, steps = start, 0
    for move in moves.removesuffix(EOS):
        if node == "a" or move not in EDGES[node]:
            break
        node, steps = move, steps + 1
    return node, steps


def optimality(prompts, outputs):
    """The shortest path's length over the walk's: 1 at best, and 0 for a walk that never arrives."""
    walks = zip(prompts, map(follow, prompts, outputs), strict=True)
    return [distance(start) / steps if node == "a" else 0.0 for start, (node, steps) in walks]


def reward_fn(prompts, outputs, **kwargs):
    """Random walks seldom arrive, so getting closer counts too."""
    closer = [
        distance(start) - distance(follow(start, moves)[0]) for start, moves in zip(prompts, outputs, strict=True)
    ]
    return [0.5 * gain + best for gain, best in zip(closer, optimality(prompts, outputs), strict=True)]


vocabulary = {token: index for index, token in enumerate([EOS, "a", *EDGES])}
letters = Tokenizer(models.BPE(vocabulary, merges=[]))
letters.decoder = decoders.Fuse()
model = GPT2Config(
    vocab_size=len(vocabulary), n_embd=64, n_layer=2, n_head=4, n_positions=8, bos_token_id=0, eos_token_id=0
)

with tempfile.TemporaryDirectory() as tokenizer_folder:
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=EOS).save_pretrained(tokenizer_folder)
    config = default_ppo_config().evolve(
        train={"seq_length": 7, "epochs": 100, "batch_size": 64, "eval_interval": 160, "tracker": None, "seed": 1},
        model={"num_layers_unfrozen": -1},
        tokenizer={"tokenizer_path": tokenizer_folder},
        optimizer={"kwargs": {"lr": 1e-3}},
        scheduler={"kwargs": {"eta_min": 1e-3}},
        method={"init_kl_coef": 0.05, "num_rollouts": 256, "ppo_epochs": 1, "gen_kwargs": {"max_new_tokens": 6}},
    )
    config.train.checkpoint_dir = "runs/shortest_paths"
    trlx.train(
        model,
        reward_fn=reward_fn,
        prompts=list(EDGES),
        eval_prompts=list(EDGES) * 20,
        metric_fn=lambda prompts, outputs: {"optimality": optimality(prompts, outputs)},
        config=config,
    )
