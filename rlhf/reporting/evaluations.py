"""Selects and labels a run's evaluations for reporting."""

import re
from collections.abc import Iterable

from rlhf.types import ON_TRAINING_DATA, SCORES_RESET, Metrics


def comparable(rows: list[Metrics]) -> list[Metrics]:
    """The lines of metrics.jsonl since the rewards, or the way of evaluating, last changed."""
    return rows[max((index for index, row in enumerate(rows) if row.get(SCORES_RESET)), default=0) :]


def eval_label(label: str, rows: Iterable[Metrics]) -> str:
    """Replaces "held out" in `label` if the run was evaluated on its training data."""
    if not any(row.get(ON_TRAINING_DATA) for row in rows):
        return label
    return re.sub(r"([Hh])eld[- ]out", lambda found: "Evaluation" if found[1] == "H" else "evaluation", label)
