"""The toolkit's exceptions, and helpers for error messages."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from rlhf.redaction import redact
from rlhf.resources import advice_for, lack_of_descriptors, os_error_of


class ToolkitError(Exception):
    """A failure whose message names the cause and the fix, so that no traceback is needed."""

    exit_status = 1
    on_all_ranks = False

    @classmethod
    def everywhere(cls, message: str) -> Self:
        """Makes an error that every rank raises at the same point, so that they can still save together."""
        error = cls(message)
        error.on_all_ranks = True
        return error


class InputError(ToolkitError):
    """The user's config, data or reward is wrong."""

    exit_status = 2


class RunError(ToolkitError):
    """The run failed."""


class Interrupted(RunError):
    """A signal asked the run to stop."""


class Diverged(RunError):
    """Training went wrong in a way that rolling back may fix."""


class BadSettings(RunError):
    """The run failed because of its settings, so it would fail again with them."""


class OutOfMemory(BadSettings):
    """The device ran out of memory, and no smaller size is left to try."""


class FileError(RunError):
    """A file could not be read or written, as on a full disk. Trying again later may work."""


def add_to(error: BaseException, sentence: str) -> None:
    """Appends a sentence, such as what was saved, to the message. It also works on a `KeyboardInterrupt`."""
    error.args = (f"{error} {sentence}".strip(),)


@contextmanager
def explain_file_errors(failure: str = "A file could not be read or written") -> Iterator[None]:
    """Turns an OS error, or any error caused by too many open files, into a `FileError`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        own = None if isinstance(error, InputError | ConnectionError | TimeoutError) else os_error_of(error)
        if cause := own if own and own.errno else lack_of_descriptors(error):
            raise FileError(f"{failure} ({excerpt(str(cause), 400)}). {advice_for(cause)}") from error
        raise


class Problems:
    """Collects input errors, so that the user sees all of them at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.found:
            self.found.append(message)

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if lack_of_descriptors(error):  # the input may well be right
                raise
            for message in error.args[1:] or error.args:
                self.add(message)

    def raise_any(self) -> None:
        if len(self.found) == 1:
            raise InputError(self.found[0])
        if self.found:
            listed = "".join(f"\n  - {message}" for message in self.found)
            raise _SeveralProblems(f"{len(self.found)} problems:{listed}", *self.found)


class _SeveralProblems(InputError):
    def __str__(self) -> str:
        return str(self.args[0])


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that names the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Valid names: {', '.join(names) or 'none'}."


def brief(error: BaseException) -> str:
    """Formats an exception on one line."""
    return f"{type(error).__name__}: {excerpt(' '.join(str(error).split()), 400)}"


def raised(error: BaseException) -> str:
    """Returns "raised ERROR (FILE, line N)", for a message about a user's function."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {brief(error)} ({frame.filename}, line {frame.lineno})"


def excerpt(text: str, limit: int = 120) -> str:
    """Shortens text. It redacts first, since a truncated secret would not be recognised."""
    text = redact(text[: limit + 4096])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Redacts secrets and replaces control characters, so that untrusted text cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "\ufffd" for c in redact(text))


def require(setting: str, needs: dict[str, bool]) -> None:
    """Raises an `InputError` that names each of `setting`'s requirements that is not met."""
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"`{setting}` needs {' and '.join(unmet)}.")
