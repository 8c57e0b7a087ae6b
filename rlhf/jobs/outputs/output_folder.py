"""Fills a new or empty folder with a model, or leaves it as it was. The folder itself may be a mount point."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlhf.errors import FileError, InputError, RunError, add_to, explain_file_errors
from rlhf.files import finish_folder, locked, saved_files

_SCRATCH = "rlhf-export.partial"


def check_is_free(output: Path) -> None:
    if os.path.lexists(output) and (not output.is_dir() or set(output.iterdir()) - _leftovers(output)):
        raise InputError(f"{output} is there already. Give --output a new or empty folder.")
    nearest = next(path for path in (output, *output.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"--output {output} cannot be written, since {nearest} is not a writable folder. Choose another."
        )


@contextmanager
def filling(output: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files move to `output` once all are written."""
    is_new, scratch = not output.exists(), output / _SCRATCH
    try:
        with explain_file_errors(f"{output} could not be written"), ExitStack() as stack:
            busy = f"Another export is writing to {output}. Choose another --output."
            stack.enter_context(locked(scratch / "lock", busy))
            stack.callback(_remove, {scratch})
            _remove(_leftovers(output) - {scratch} | {scratch / "model"})
            (folder := scratch / "model").mkdir()
            yield folder
            finish_folder(folder)
            if set(output.iterdir()) != {scratch}:
                raise RunError(f"Something else has written to {output} meanwhile. Choose another --output.")
            _move_all(folder, output)
    except (FileError, KeyboardInterrupt) as error:
        add_to(error, "Nothing was exported. Run the same command again.")
        raise
    finally:
        with suppress(OSError):  # it is not empty
            if is_new:
                output.rmdir()


def _move_all(folder: Path, output: Path) -> None:
    # The config goes last, since nothing loads without it.
    names = sorted(os.listdir(folder), key=lambda name: name in ("config.json", "adapter_config.json"))
    try:
        for name in names:
            (folder / name).rename(output / name)
    except BaseException:
        _remove({output / name for name in names})
        raise


def _leftovers(output: Path) -> set[Path]:
    """The paths that a killed export left behind."""
    moved = saved_files(output) if (output / _SCRATCH / "model").is_dir() else []
    return {output / _SCRATCH, *(output / path.relative_to(output).parts[0] for path in moved)}


def _remove(paths: set[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
