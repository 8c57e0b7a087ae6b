"""What may be said of a run's evaluations."""

import re
from collections.abc import Iterable

from rlhf.types import ON_TRAINING_DATA, SCORES_RESET, Metrics


def comparable(rows: list[Metrics]) -> list[Metrics]:
    """The lines of metrics.jsonl since the rewards, or the way of evaluating, last changed."""
    return rows[max((index for index, row in enumerate(rows) if row.get(SCORES_RESET)), default=0) :]


def true_label(label: str, rows: Iterable[Metrics]) -> str:
    """What was trained on is not called held out."""
    if not any(row.get(ON_TRAINING_DATA) for row in rows):
        return label
    return re.sub(r"([Hh])eld[- ]out", lambda found: "Evaluation" if found[1] == "H" else "evaluation", label)
