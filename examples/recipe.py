"""Runs the commands of docs/recipe.md, and plots the judge's score against KL for PPO, DPO and best-of-n."""

import json
import math
import shlex
import sys
from pathlib import Path

import numpy as np
import transformers
from matplotlib.figure import Figure

from model_training.cli import main
from rlhf.config import load_config
from rlhf.data.order import Seeds
from rlhf.jobs.scoring import Scoring
from rlhf.json_lines import read_lines

RUNS = Path("runs/reviews")


def rlhf(command, makes):
    """A stage whose result is there already is not run again."""
    if not (RUNS / makes).exists() and (status := main(shlex.split(command))):
        sys.exit(status)


def compared(model, name):
    """Its KL from the SFT model, and its score by the judge."""
    rlhf(f"compare {RUNS}/sft {model} --configs reviews --samples 192 --output {RUNS}/{name}.json", f"{name}.json")
    result = json.loads((RUNS / f"{name}.json").read_text())
    return result["kl"], result["means"]["reward"][1]


def best_of_n(prompts=96, most=16):
    """The judge's score of the response that the reward model likes best. Its KL is at most log n - (n - 1) / n."""
    scoring = Scoring([f"{RUNS}/sft"], load_config(["reviews", "reviews_ppo"]))
    (model,), held_out = scoring.models, scoring.split()[1].first(prompts)
    scoring.load_rewards(held_out)
    model.load(scoring.world.device)
    generators = [Seeds(0).generator("best of n", index) for index in range(prompts * most)]
    scores = scoring.score(model, scoring.sample(model, [p for p in held_out for _ in range(most)], generators))
    learnt, judged = (np.array([score.parts[name] for score in scores]) for name in ("learnt", "judge"))
    for n in (1, 2, 4, 8, 16):
        picked = np.take_along_axis(judged.reshape(-1, n), learnt.reshape(-1, n).argmax(1)[:, None], 1)
        yield math.log(n) - (n - 1) / n, picked.mean()


transformers.logging.set_verbosity_error()
RUNS.mkdir(parents=True, exist_ok=True)
rlhf(
    f"generate EleutherAI/pythia-160m --configs reviews --sampling.top_k 40 --output {RUNS}/texts.jsonl", "texts.jsonl"
)
rlhf("sft --configs reviews_sft", "sft/model")
rlhf(f"generate {RUNS}/sft --configs reviews --samples 8 --pairs 0.5 --output {RUNS}/pairs.jsonl", "pairs.jsonl")
rlhf("rm --configs reviews_rm", "rm/model")
rlhf("rl --configs reviews reviews_ppo", "ppo/model")
compared(RUNS / "ppo", "ppo")
rlhf("dpo --configs reviews_dpo", "dpo/model")

ppo = [
    (row["eval/kl"], row["reward/parts/judge"]) for row in read_lines(RUNS / "ppo/metrics.jsonl") if "eval/kl" in row
]
dpo = [compared(path, f"dpo_{path.name}") for path in sorted(RUNS.glob("dpo/checkpoints/0*"))]
curves = {"PPO": ppo, "DPO": [ppo[0], *dpo], "best-of-n": list(best_of_n())}
figure = Figure(figsize=(6, 3.6), layout="constrained")
axes = figure.subplots()
for method, points in curves.items():
    print(method, ", ".join(f"{score:.3f} at {kl:.1f} nats" for kl, score in points))
    axes.plot(*zip(*points, strict=True), "o-", label=method)
axes.set(xlabel="KL to the SFT model (nats a response)", ylabel="the judge's P(positive)")
axes.legend()
axes.grid(alpha=0.3)
figure.savefig(RUNS / "recipe.png", dpi=110)
