"""Checks whether a reward model that `rlhf rm` trained beats a length-only baseline."""

from collections.abc import Mapping

from rlhf.types import Metrics

KEY = "held_out_accuracy"  # in the model's config.json


def summary(metrics: Metrics) -> Metrics:
    """Summarizes an evaluation. If people prefer short replies, the baseline picks the shorter one."""
    longer = metrics["eval/longer_accuracy"]
    ours = {key: metrics[f"eval/{key}"] for key in ("accuracy", "accuracy_low", "accuracy_high")}
    return ours | {"by_length": max(longer, 1 - longer)}


def doubt(name: str, found: Mapping[str, float] | None) -> str | None:
    if not found or found["accuracy_low"] > found["by_length"]:
        return None
    return (
        f"The reward model {name} is not shown to be better than going by length: its held-out accuracy is "
        f"{found['accuracy']:.2f} (95% interval {found['accuracy_low']:.2f} to {found['accuracy_high']:.2f}), and "
        f"length alone gets {found['by_length']:.2f}. A policy that is trained on it may learn nothing of use. Train "
        "it on more data, or from a larger model; if the interval is wide, hold out more."
    )
