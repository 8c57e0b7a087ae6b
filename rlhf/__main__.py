"""Starts the `rlhf` command, after checking that `model_training` is this toolkit's package."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import NoReturn


def main(*first_arguments: str) -> NoReturn:
    spec = importlib.util.find_spec("model_training")
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]
    # Open-Assistant's package has the same name, and either hides ours or is installed over it.
    if theirs := next((folder for folder in folders if (folder / "custom_datasets").is_dir()), None):
        print(
            f"error: {theirs} is Open-Assistant's `model_training`, which hides this toolkit's. Run "
            "`pip uninstall model_training` and install rlhf-toolkit again, or take that folder off PYTHONPATH.",
            file=sys.stderr,
        )
        sys.exit(2)
    sys.exit(importlib.import_module("model_training.cli").main([*first_arguments, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
