"""Console output and logging. Only rank 0 prints."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.errors import excerpt, printable
from rlhf.reporting.evaluations import eval_label
from rlhf.resources import DISK_FULL
from rlhf.types import Metrics

IN_NOTEBOOK = Console().is_jupyter
# In a notebook rich would make each line a display, and the kernel claims to be a terminal but has no cursor control.
console = Console(
    highlight=False, markup=False, emoji=False, force_jupyter=False, force_terminal=False if IN_NOTEBOOK else None
)

_HEADLINES = {
    "rollout_scores/mean": "reward",
    "policy/kl": "KL",
    "rollout/length": "length",
    "train/loss": "loss",
    "reward/mean": "held-out reward",
    "eval/kl": "held-out KL",
    "eval/teacher_kl": "KL to the teacher",
    "eval/loss": "held-out loss",
    "eval/accuracy": "accuracy",
    "eval/kendall_tau": "tau",
    "eval/longer_accuracy": "pick-the-longer accuracy",
    "time/iteration": "seconds",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        with unless_disk_is_full():
            if record.levelno >= logging.WARNING:
                print(f"warning: {message}", file=sys.stderr, flush=True)
            else:
                console.print(message, soft_wrap=True)


@contextmanager
def unless_disk_is_full() -> Iterator[None]:
    """Output is often redirected to a file, and a failed print must not keep a run from saving."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise


def set_up_logging() -> None:
    """Sends our messages to the console of rank 0, and turns the libraries' noise off unless RLHF_DEBUG is set."""
    logger = logging.getLogger("rlhf")
    if any(isinstance(handler, _Handler) for handler in logger.handlers):
        return
    handler, is_main = _Handler(logging.INFO), is_main_process()
    handler.addFilter(lambda record: is_main or getattr(record, "of_one_rank", False))  # which rank 0 cannot know of
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)  # on every rank, since the one that fills the cache stores its warnings in it
    logger.propagate = False
    if os.environ.get("RLHF_DEBUG"):
        return
    for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    for name in ("DeepSpeed", "accelerate", "matplotlib", "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(torch|transformers|peft|deepspeed|accelerate|huggingface_hub)\b")


def hide_library_bars() -> None:
    """Hides progress bars, except for downloads on a terminal, since a large model takes minutes."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.disable_progress_bar()
    if is_main_process() and console.is_terminal:
        huggingface_hub.utils.enable_progress_bars()


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def headline(metrics: Metrics) -> str:
    line = "  ".join(f"{label} {metrics[key]:.3f}" for key, label in _HEADLINES.items() if key in metrics)
    return eval_label(line, [metrics])


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    table = Table(*map(printable, header), title=Text(printable(title)), title_justify="left")
    table.show_lines = len(header) > 3
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(
            *(Text(f"{cell:.3f}" if isinstance(cell, float) else printable(excerpt(str(cell), 300))) for cell in row)
        )
    console.print(table)
