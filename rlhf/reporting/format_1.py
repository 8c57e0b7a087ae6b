"""Finds a run's files by their names and content in a format 1 run folder, which has no ledger."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlhf.config.migration import is_complete
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import InputError
from rlhf.files import CHECKPOINT_FILES, MODEL_FILES, read_start, saved_files
from rlhf.models.io.checkpoint import CHECKPOINT_NAME
from rlhf.resources import tolerating

_REPORT = r"<!doctype html>\n(<.*>\n){4}<meta http-equiv=.*\n<title>.*\n<style>\n  body \{ font: 15px/1\.45 "
_STATE = r'\{\n "format": \d+,\n "version": .*\n "identity": '


def run_files(root: Path) -> Iterator[Path]:
    config = root / "config.yaml"
    is_saved = False
    with tolerating(InputError):
        # `rlhf configs show` also prints every key, but with a comment on each line.
        is_saved = bool(re.match(r"output_dir: (?!.*  # )", read_start(config))) and is_complete(read_yaml(config))
    if not is_saved:
        return
    yield from (config, root / "metrics.jsonl", root / "samples.jsonl")
    for folder in root.glob("checkpoints/*"):
        numbered, state = CHECKPOINT_NAME.fullmatch(folder.name), read_start(folder / "state.json")
        aside = re.fullmatch(r"\d{6,}\.(abandoned|previous)|partial|removing", folder.name)
        if ((numbered or aside) and re.match(_STATE, state)) or (numbered and not state):
            yield from saved_files(folder, CHECKPOINT_FILES)
    if "\nTrained with rlhf-toolkit " in read_start(root / "model" / "README.md"):
        yield from saved_files(root / "model", MODEL_FILES)
    events = saved_files(root / "tensorboard", r"events\.out\.tfevents\.[^/]*")
    yield from (path for path in events if re.search("time/(evaluation|iteration)", read_start(path)))


def is_report(path: Path) -> bool:
    """Whether this is a report from before reports had a marker."""
    return bool(re.match(_REPORT, read_start(path)))
