"""A JSONL file that is written in batches. Until it is complete, a journal beside it lets the same command resume."""

import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlhf.errors import InputError, RunError, add_to, explain_file_errors
from rlhf.files import locked, sync, write_text
from rlhf.json_lines import Row, append_lines, read_lines, rows_of, truncate_lines
from rlhf.redaction import redact

log = logging.getLogger(__name__)


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.incomplete")


class ResumableOutput:
    def __init__(self, path: Path, digest: str) -> None:
        """Truncates an existing file after its last complete batch."""
        self.path, self.journal = path, journal_of(path)
        if not path.exists():
            write_text(self.journal, f'{{"request": "{digest}"}}\n')
        header, *batches = read_lines(self.journal) or [{}]
        if header.get("request") != digest:
            raise InputError(
                f"{path} is there already, from a command with another model, config, code or data. Move it, or give "
                "another --output."
            )
        present = sum(1 for _ in rows_of(path))
        self.batches = [batch for batch in batches if batch["lines"] <= present]
        self.lines = self.batches[-1]["lines"] if self.batches else 0
        _keep_first(self.journal, 1 + len(self.batches))
        _keep_first(path, self.lines)
        if self.batches:
            log.info("Resuming %s after its first %d lines.", path, self.lines)

    def append(self, rows: list[Row]) -> None:
        # This is training data, so text that only looks like a secret stays.
        holds_a_secret = redact(text := json.dumps(rows, default=str), only_known=True) != text
        append_lines(self.path, redact(rows, only_known=True) if holds_a_secret else rows)
        self.lines += len(rows)

    def end_batch(self, state: Row) -> None:
        sync(self.path)
        append_lines(self.journal, [state | {"lines": self.lines}])


@contextmanager
def resumable_output(path: Path, digest: str) -> Iterator[ResumableOutput]:
    lock = path.with_name(f".{path.name}.lock")
    with explain_file_errors(), ExitStack() as stack:
        stack.enter_context(locked(lock, f"Another command is writing to {path}. Stop it, or give another --output."))
        stack.callback(lock.unlink, missing_ok=True)
        yield stack.enter_context(_writing(path, digest))


@contextmanager
def _writing(path: Path, digest: str) -> Iterator[ResumableOutput]:
    """A file with no lines is removed at the end."""
    try:
        with explain_file_errors(f"{path} could not be written"):
            yield ResumableOutput(path, digest)
            journal_of(path).unlink()
    except (RunError, KeyboardInterrupt) as error:
        if _has_lines(path):
            add_to(error, f"{path} is incomplete. Run the same command again to finish it.")
        raise
    finally:
        with suppress(OSError):
            if not _has_lines(path):
                path.unlink(missing_ok=True)
                journal_of(path).unlink(missing_ok=True)


def _has_lines(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _keep_first(path: Path, count: int) -> None:
    numbers = itertools.count()
    truncate_lines(path, lambda _: next(numbers) >= count)
