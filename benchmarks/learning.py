"""Runs RL methods on small tasks, and plots held-out reward against rollouts. See docs/learning.md."""

import argparse
import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from learning_tasks import TASKS
from matplotlib.figure import Figure
from ruamel.yaml import YAML

import rlhf
from rlhf.json_lines import read_lines
from rlhf.reporting.run_folder import RunFolder

ROLLOUTS = 64  # in an iteration, which is the default
STUDENT_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}  # for a 95% interval, by the number of seeds


def folder_of(runs, task, method, seed):
    return runs / task / method.replace(" ", ",").replace("/", "_") / str(seed)


def train(runs, task, method, seed):
    """`method` is an algorithm's name, and then any overrides, as in `grpo rl.group_size=8`."""
    algorithm, *pairs = method.split()
    folder = folder_of(runs, task, method, seed)
    overrides = {"rl.algorithm": algorithm, "seed": seed, "output_dir": str(folder), "overwrite": True}
    overrides |= {"train.checkpoint_every": 0, "train.keep_best": False}
    overrides |= {key: YAML(typ="safe").load(value) for key, value in (pair.split("=", 1) for pair in pairs)}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".log").open("w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        _, config, arguments = TASKS[task](runs)
        rlhf.train([{"train": {"eval_size": 256}}, config], overrides=overrides, **arguments)
    print(f"Finished {folder}.", flush=True)


def train_all(options):
    """Each run has a process and a thread of its own, so the results do not depend on the number of cores."""
    os.environ["OMP_NUM_THREADS"] = "1"
    runs = [(options.runs, t, m, s) for t in options.tasks for s in options.seeds for m in options.methods]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for task in options.tasks:  # one at a time, since they build and share models
            pool.submit(TASKS[task], options.runs).result()
        for future in [pool.submit(train, *run) for run in runs if not is_finished(folder_of(*run))]:
            future.result()


def is_finished(folder):
    run = RunFolder(folder)
    return run.model.exists() and not run.unfinished.exists()


def column(runs, key, where="reward/mean"):
    """[seeds, evaluations]"""
    return np.array([[row.get(key, np.nan) for row in rows if where in row] for rows in runs], float)


def interval(values):
    """The mean over the seeds, and the half width of its 95% interval."""
    count = len(values)
    spread = STUDENT_T[min(count, 5)] * np.std(values, 0, ddof=1) / count**0.5 if count > 1 else np.nan
    return np.mean(values, 0), spread


def rollouts_to_reach(target, rollouts, rewards):
    """Where the curve first crosses `target`, with straight lines between the evaluations."""
    if not (reached := np.flatnonzero(rewards >= target)).size:
        return None
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return np.interp(target, rewards[around], rollouts[around])


def at_kl(limits, runs):
    """Each run's reward where its KL was at `limits`: [seeds, limits]."""
    pairs = zip(column(runs, "eval/kl"), column(runs, "reward/mean"), strict=True)
    return np.array([np.interp(limits, np.maximum.accumulate(kl), rewards) for kl, rewards in pairs])


def report(task, title, results, axes):
    """Prints a row of the table for each method, and draws its curve. The last method is the one to reach."""
    by_kl = task == "sentiment" and not any(np.isnan(column(runs, "eval/kl")).any() for runs in results.values())
    if by_kl:
        limits = np.linspace(0, min(column(runs, "eval/kl").max(1).min() for runs in results.values()), 9)
        curves = {method: (limits, at_kl(limits, runs)) for method, runs in results.items()}
        title += f", at {limits[-1]:.1f} nats"
    else:
        curves = {
            m: (column(runs, "iteration")[0] * ROLLOUTS, column(runs, "reward/mean")) for m, runs in results.items()
        }
    target = list(curves.values())[-1][1].mean(0)[-1]
    for method, (x, rewards) in curves.items():
        mean, spread = interval(rewards)
        axes.plot(x, mean, "o-", markersize=3, label=method)
        axes.fill_between(x, mean - spread, mean + spread, alpha=0.15)
        needed = None if by_kl else rollouts_to_reach(target, x, mean)
        explained = column(results[method], "critic/explained_variance", where="time/iteration")
        cells = [
            "{:.2f} ± {:.2f}".format(*interval(rewards[:, -1])),
            "" if by_kl else f"{needed:,.0f} of {x[-1]:,.0f}" if needed is not None else "not reached",
            f"{column(results[method], 'eval/kl')[:, -1].mean():.1f}",
            f"{explained[:, explained.shape[1] // 2 :].mean():.2f}",
        ]
        print("|", " | ".join([title, method, *(cell.replace("nan", "") for cell in cells)]), "|")
    axes.set(title=title, xlabel="KL (nats a response)" if by_kl else "rollouts", ylabel="held-out reward")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["ppo", "grpo"], help="such as 'grpo rl.group_size=8'")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="tune on others, such as 10 and 11")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="runs at once")
    parser.add_argument("--runs", type=Path, default="runs/learning", help="a finished run in it is not repeated")
    parser.add_argument("--plot", type=Path, help="by default, learning.png among the runs")
    options = parser.parse_args()
    train_all(options)

    figure, rows = Figure(figsize=(10, 3.4 * -(-len(options.tasks) // 2)), layout="constrained"), len(options.tasks)
    print("| task | method | final reward | rollouts to reach the last method's | KL | explained variance |")
    print("|---|---|---|---|---|---|")
    for index, task in enumerate(options.tasks):
        results = {
            method: [
                read_lines(folder_of(options.runs, task, method, seed) / "metrics.jsonl") for seed in options.seeds
            ]
            for method in options.methods
        }
        report(task, TASKS[task](options.runs).title, results, figure.add_subplot(-(-rows // 2), 2, index + 1))
    figure.savefig(plot := options.plot or options.runs / "learning.png", dpi=100)
    print(f"The plot is {plot}.")


if __name__ == "__main__":
    main()
