"""The report's charts, as SVG."""

import io
from collections.abc import Iterator
from typing import cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlhf.reporting.evaluations import eval_label
from rlhf.types import Json, Metrics

Runs = dict[str, list[Metrics]]
Curves = list[tuple[str, str, str]]  # legend label, x metric, y metric

# A chart's first curve is solid, and the others are dashed with markers.
_REWARD = [("rollouts", "step", "rollout_scores/mean"), ("held out", "step", "reward/mean")]
_CHARTS = {
    "KL (nats a response)": [("rollouts", "step", "policy/kl"), ("held out", "step", "eval/kl")],
    "KL to the teacher (nats a token)": [
        ("rollouts", "step", "rollout/teacher_kl"),
        ("held out", "step", "eval/teacher_kl"),
    ],
    "Reward against KL": [("rollouts", "policy/kl", "rollout_scores/mean"), ("held out", "eval/kl", "reward/mean")],
    "Response length (tokens)": [("rollouts", "step", "rollout/length"), ("held out", "step", "eval/length")],
    "Turns in an episode": [("rollouts", "step", "episodes/turns"), ("held out", "step", "eval/episodes/turns")],
    "Tool calls in an episode": [
        (event, "step", f"tools/{event}") for event in ("calls", "malformed", "unknown", "errors", "timeouts")
    ],
    "Share of responses cut off": [("", "step", "rollout/cut")],
    "Share of groups with no variance": [("", "step", "rollout/uniform_groups")],
    "Share of scores at clip_reward": [("", "step", "rollout/saturated")],
    "Entropy (nats a token)": [("", "step", "policy/entropy")],
    "Share of tokens clipped": [("", "step", "policy/clipfrac")],
    "Policy loss": [("", "step", "losses/policy_loss")],
    "Variance that the critic explains": [
        ("of the returns", "step", "critic/explained_variance"),
        ("beyond its first value", "step", "critic/foresight"),
    ],
    "Value loss": [("", "step", "losses/value_loss")],
    "Loss": [("training", "step", "train/loss"), ("held out", "step", "eval/loss")],
    "Held-out accuracy": [("model", "step", "eval/accuracy"), ("pick the longer", "step", "eval/longer_accuracy")],
    "Gradient norm": [("", "step", "grad_norm")],
}
_PHASES = {
    "sampling": "time/rollout_generate",
    "sending weights": "time/rollout_weights",
    "reward": "time/rollout_score",
    "reference": "time/rollout_reference",
    "updates": "time/update",
    "evaluation": "time/evaluation",
}
_STYLE: Json = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "legend.frameon": False,
}


def charts(runs: Runs) -> Iterator[tuple[str, str]]:
    """The title and the SVG of each chart that the runs have data for."""
    rows = [row for own in runs.values() for row in own]
    with matplotlib.rc_context(_STYLE):
        for title, curves in ({"Reward": _REWARD} | _datasets(rows) | _reward_parts(rows) | _CHARTS).items():
            if any(x in row and y in row for _, x, y in curves for row in rows):
                axes = _lines(runs, [(eval_label(label, rows), x, y) for label, x, y in curves])
                if title.startswith("Share"):
                    top = max(axes.dataLim.ymax, 0.01)
                    axes.set_ylim(-0.03 * top, 1.05 * top)
                yield eval_label(title, rows), _svg(axes)
        prefix = "over_optimised/"
        for name in dict.fromkeys(key.removeprefix(prefix) for row in rows for key in row if key.startswith(prefix)):
            yield f"Trained reward and {name}, against KL", _svg(_over_optimisation(runs, name))
        yield "Where the time went (seconds)", _svg(_time(runs))


def _datasets(rows: list[Metrics]) -> dict[str, Curves]:
    """A chart for each data set, so that one's gain cannot hide another's loss."""
    names = dict.fromkeys(key.partition("/datasets/")[2] for row in rows for key in row if "/datasets/" in key)
    kinds = {
        "Reward": [("rollouts", "rollout_scores"), ("held out", "reward")],
        "Held-out loss": [("", "eval/loss")],
        "Held-out accuracy": [("", "eval/accuracy")],
    }
    return {
        f"{title} on {name}": [(label, "step", f"{key}/datasets/{name}") for label, key in curves]
        for title, curves in kinds.items()
        for name in names
    }


def _reward_parts(rows: list[Metrics]) -> dict[str, Curves]:
    """A chart for each reward, since their scales differ. A lone reward that equals the total needs none."""
    parts = [
        (key.removeprefix(f"{side}/parts/"), value == row.get(f"{side}/mean"))
        for row in rows
        for key, value in row.items()
        if (side := key.partition("/parts/")[0]) in ("rollout_scores", "reward")
    ]
    names = dict.fromkeys(name for name, _ in parts)
    if len(names) == 1 and all(is_total for _, is_total in parts):
        return {}
    return {
        f"Reward: {name}": [(label, x, y.replace("mean", f"parts/{name}")) for label, x, y in _REWARD] for name in names
    }


def _axes() -> Axes:
    axes = Figure(figsize=(4.4, 2.7)).add_axes((0.16, 0.16, 0.81, 0.8))
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _lines(runs: Runs, curves: Curves) -> Axes:
    axes = _axes()
    drawn = (row for rows in runs.values() for row in rows if any(y in row for _, _, y in curves))
    x_unit = "iteration" if all("iteration" in row for row in drawn) else "step"
    for number, (name, rows) in enumerate(runs.items()):
        for index, (label, x, y) in enumerate(curves):
            x_key = x_unit if x == "step" else x
            if points := [(row[x_key], row[y]) for row in rows if x_key in row and y in row]:
                legend = label if len(runs) == 1 else "" if index else f" {name}"
                colour = f"C{index if len(runs) == 1 else number}"
                style = "o--" if index or len(points) == 1 else "-" if x == "step" else "."
                axes.plot(*zip(*points, strict=True), style, label=legend, color=colour, linewidth=1.3, markersize=3.5)
    by_step = curves[0][1] == "step"
    axes.set_xlabel(x_unit.replace("step", "optimizer step") if by_step else "KL (nats a response)")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=by_step))
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
    return axes


def _over_optimisation(runs: Runs, name: str) -> Axes:
    """Plots the trained and the watched reward on separate y axes. A red cross marks over-optimisation."""
    left, key = _axes(), f"reward/parts/{name}"
    left.set_position((0.14, 0.16, 0.72, 0.8))
    right = left.twinx()
    for number, rows in enumerate(runs.values()):
        rows = [row for row in rows if key in row and "eval/kl" in row]
        kl, colours = [row["eval/kl"] for row in rows], ["C0", "C1"] if len(runs) == 1 else [f"C{number}"] * 2
        left.plot(kl, [row["reward/mean"] for row in rows], "--", color=colours[0], linewidth=1.3)
        right.plot(kl, [row[key] for row in rows], "o-", color=colours[1], linewidth=1.3, markersize=3.5)
        alarms = [row for row in rows if row.get(f"over_optimised/{name}")]
        right.plot([row["eval/kl"] for row in alarms], [row[key] for row in alarms], "x", color="red", markersize=8)
    left.set(xlabel="KL (nats a response)", ylabel="trained (dashed)")
    right.set_ylabel(f"{name} (solid)")
    right.spines.right.set_visible(True)
    return left


def _time(runs: Runs) -> Axes:
    axes = _axes()
    phases = {label: key for label, key in _PHASES.items() if any(key in row for rows in runs.values() for row in rows)}
    for number, rows in enumerate(runs.values()):
        positions = [index + (number + 0.5) * 0.8 / len(runs) - 0.4 for index in range(len(phases))]
        axes.barh(positions, [sum(row.get(key, 0) for row in rows) for key in phases.values()], 0.8 / len(runs))
    axes.set_yticks(range(len(phases)), list(phases))
    axes.set_position((0.2, 0.16, 0.77, 0.8))
    axes.invert_yaxis()
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    cast(Figure, axes.figure).savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
