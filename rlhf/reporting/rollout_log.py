"""rollouts.jsonl: a line for each logged training rollout."""

import logging
import math
import os
from collections.abc import Sequence

from rlhf.json_lines import append_lines, truncate_lines
from rlhf.redaction import redact
from rlhf.reporting.run_folder import RunFolder
from rlhf.types import Json

log = logging.getLogger(__name__)


class RolloutLog:
    """If the user has a file of this name, it is kept and the run continues without logging rollouts."""

    def __init__(self, folder: RunFolder) -> None:
        self.path, self.ledger = folder.rollouts, folder.ledger
        self._warned = False

    @property
    def is_foreign(self) -> bool:
        return self.path.is_dir() or (os.path.lexists(self.path) and bool(self.ledger.foreign(self.path)))

    def append(self, iteration: int, rows: Sequence[dict[str, Json]]) -> None:
        if not rows:
            return
        if self.is_foreign:
            if not self._warned:
                log.warning("No run wrote %s, so it is kept and no rollouts are logged. Move it.", self.path)
            self._warned = True
            return
        if not self.path.exists():
            self.ledger.create(self.path)
        append_lines(self.path, ({"iteration": iteration} | _storable(row) for row in rows))

    def forget_after(self, iteration: int) -> None:
        if self.is_foreign or not self.path.exists():
            return
        # No run reads this log, so a row that is broken need not stop one.
        truncate_lines(
            self.path, lambda row: isinstance(at := row.get("iteration"), int) and at > iteration, strict=False
        )
        if not self.path.stat().st_size:
            self.ledger.remove(self.path)


def _storable(value: Json) -> Json:
    """Redacts secrets before JSON escapes them, and turns non-JSON values, as in tool arguments, into strings."""
    if isinstance(value, dict):
        return {redact(str(key)): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return redact(str(value))
