"""Runs the demo with PPO, GRPO and RLOO on three seeds, and plots reward against KL. See docs/rl.md."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rlhf.json_lines import read_lines

METHODS = {"PPO": [], "GRPO": ["grpo"], "RLOO": ["rloo"]}
SEEDS = (0, 1, 2)
SMOOTHING = 4  # iterations


def metrics_of(method, seed, runs):
    """Trains, unless the folder already holds that run's model."""
    folder = runs / f"{method.lower()}-{seed}"
    if not (folder / "model").exists():
        arguments = ["--configs", "sentiment_demo", *METHODS[method], "--seed", str(seed), "--output_dir", folder]
        subprocess.run([sys.executable, "-m", "rlhf", "rl", *arguments], check=True, stdout=subprocess.DEVNULL)
    return read_lines(folder / "metrics.jsonl")


def smoothed(rows, key):
    return np.convolve([row[key] for row in rows if key in row], np.ones(SMOOTHING) / SMOOTHING, "valid")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default="runs/methods")
    parser.add_argument("--plot", default="docs/methods.png")
    options = parser.parse_args()

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, method in enumerate(METHODS):
        for seed in SEEDS:
            rows, colour = metrics_of(method, seed, options.runs), f"C{index}"
            before, after, kl = rows[0]["reward/parts/positive"], rows[-1]["reward/parts/positive"], rows[-1]["eval/kl"]
            seconds = sum(row.get("time/iteration", 0) for row in rows)
            print(f"{method} seed {seed}: P(positive) {before:.3f} to {after:.3f}, KL {kl:.1f}, {seconds:.0f} s")
            curve = smoothed(rows, "policy/kl"), smoothed(rows, "rollout_scores/parts/positive")
            axes.plot(*curve, color=colour, alpha=0.5, linewidth=1)
            axes.scatter(kl, after, color=colour, edgecolor="black", zorder=3, label=None if seed else method)
    axes.set(xlabel="KL to the starting model (nats a response)", ylabel="P(positive)")
    axes.legend(title="lines: training\ndots: held out, at the end", loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
