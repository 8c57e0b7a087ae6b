"""How a program ends: status 0 when done, 2 for wrong input and 1 for a failed run, with one message."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlhf.errors import Interrupted, ToolkitError, explain_file_errors, printable
from rlhf.files import write_text
from rlhf.reporting.ledger import MARKERS, Ledger
from rlhf.training.signals import Terminated, sigterm_as_ctrl_c

_WAIT_FOR_RANK_0_SECONDS = 5


class Exit:
    def __init__(self) -> None:
        self.folder = Path()  # where error.txt goes: the run folder, once that is known
        self.ranks_agree = True  # until the ranks do different work, they all raise the same errors

    def status_of(self, program: Callable[[], None]) -> int:
        try:
            with sigterm_as_ctrl_c(), explain_file_errors():
                program()
        except KeyboardInterrupt as error:
            return self._report(
                Interrupted(f"Stopped by {'SIGTERM' if isinstance(error, Terminated) else 'Ctrl-C'}. {error}".strip())
            )
        except ToolkitError as error:
            return self._report(error)
        except BrokenPipeError:  # the reader of our output, such as `head`, has closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception:
            self._print_error(traceback.format_exc().rstrip())
            return 1
        return 0

    def _report(self, error: ToolkitError) -> int:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # A launcher kills every rank once one exits, so local rank 0 gets time to print the error.
            time.sleep(_WAIT_FOR_RANK_0_SECONDS)
            if error.on_all_ranks or self.ranks_agree:
                return error.exit_status
        details = "".join(traceback.format_exception(error)) if os.environ.get("RLHF_DEBUG") else ""
        self._print_error(f"{details}error: {error}")
        return error.exit_status

    def _print_error(self, message: str) -> None:
        message = printable(message)
        print(message, file=sys.stderr, flush=True)
        if "LOCAL_RANK" in os.environ:  # the launcher is about to bury the message under its own traceback
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                if not Ledger(self.folder).foreign(path := self.folder / "error.txt"):
                    write_text(path, f"{MARKERS[path.name]}{message}\n")
