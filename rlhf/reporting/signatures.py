"""How a run's files are told by their content, which is all that a folder of the first release offers."""

import json
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from rlhf.config.migration import is_complete
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import InputError
from rlhf.models.io.checkpoint import CHECKPOINT_NAME
from rlhf.resources import tolerating

ERROR_HEADING = "rlhf-toolkit stopped with this message:\n"
TRAINED_HEADING = "Hashes of the prompts that this run of rlhf-toolkit trains on:\n"
UNFINISHED_HEADING = "This run of rlhf-toolkit has not finished. The digest of what it was asked to do:\n"

_LEDGER = r'\{\n "written_by": "rlhf-toolkit",'
_LOG = r'\{"step": \d+, |\{"?[step": \d,]*$'  # the first line may be cut short
OPENINGS = {
    "rlhf_files.json": _LEDGER,
    "rlhf_files.partial": _LEDGER,
    "config.yaml": r"(?s).*^output_dir: .*^optimizer:$.*^guards:$",
    "metrics.jsonl": _LOG,
    "samples.jsonl": _LOG,
    "rollouts.jsonl": r'\{"iteration": \d+, "group": |\{["a-z: \d,]{0,28}\Z',
    ".trained_prompts": TRAINED_HEADING,
    ".unfinished": UNFINISHED_HEADING,
    "error.txt": rf"{ERROR_HEADING}|error: |Traceback \(most recent call last\)",
    "report.html": r"<!doctype html>\n(<.*>\n){4}<meta http-equiv=.*\n<title>.*\n<style>\n  body \{ font: 15px/1\.45 ",
    "comparison.json": r'\{\n "models": \[\n.*\n.*\n \],\n "prompts": ',
    "state.json": r'\{\n "format": \d+,\n "version": .*\n "identity": ',
    "README.md": r"(?s).*^Trained with rlhf-toolkit ",
}
_CHECKPOINT_FILE = r"state\.json|tensors-\d{4,}\.safetensors"
_MODEL_FILE = (
    r"README\.md|(adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json"
    r"|tokenizer\.json|chat_template\.jinja"
    r"|(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|additional_chat_templates/.*\.jinja"
)


def is_signed(path: Path, kind: str | None = None) -> bool:
    """Whether a file begins as ours of that name do."""
    return bool(re.match(OPENINGS[kind or path.name], _start(path), re.MULTILINE))


def saved_in(folder: Path, names: str = rf"{_CHECKPOINT_FILE}|{_MODEL_FILE}|\.tmp\w{{6}}") -> list[Path]:
    """The files with names that saving gives. safetensors writes to .tmpXXXXXX first."""
    found = [] if folder.is_symlink() else folder.rglob("*")
    return [path for path in found if re.fullmatch(names, path.relative_to(folder).as_posix())]


def self_evident(root: Path, listed: Container[str]) -> Iterator[Path]:
    """Files that need no listing: a checkpoint may be copied in, and the others are written without the lock."""
    names = ("report.html", "rlhf_files.partial", ".trained_prompts", ".unfinished")
    yield from (root / name for name in names if is_signed(root / name))
    if (partial := root / "rlhf_files.partial").is_file() and not partial.stat().st_size:
        yield partial
    if _start(root / "error.txt").startswith(ERROR_HEADING):
        yield root / "error.txt"
    for folder in root.glob("checkpoints/*"):
        unlisted = f"checkpoints/{folder.name}/state.json" not in listed
        if unlisted and CHECKPOINT_NAME.fullmatch(folder.name) and is_signed(folder / "state.json"):
            with suppress(ValueError, LookupError):
                state = json.loads((folder / "state.json").read_bytes())
                if state["progress"]["round"] == int(folder.name):
                    yield from (folder / name for name in ["state.json", *state["files"]])


def of_the_first_release(root: Path) -> Iterator[Path]:
    config = root / "config.yaml"
    is_saved = False
    with tolerating(InputError):
        # `rlhf configs show` gives every key too, but with a comment on each line.
        is_saved = bool(re.match(r"output_dir: (?!.*  # )", _start(config))) and is_complete(read_yaml(config))
    if not is_saved:
        return
    yield from (config, root / "metrics.jsonl", root / "samples.jsonl")
    yield from (root / "error.txt",) * is_signed(root / "error.txt")
    for folder in root.glob("checkpoints/*"):
        numbered, state = CHECKPOINT_NAME.fullmatch(folder.name), folder / "state.json"
        aside = re.fullmatch(r"\d{6,}\.(abandoned|previous)|partial|removing", folder.name)
        if ((numbered or aside) and is_signed(state)) or (numbered and not _start(state)):
            yield from saved_in(folder, _CHECKPOINT_FILE)
    if is_signed(root / "model" / "README.md"):
        yield from saved_in(root / "model", _MODEL_FILE)
    events = saved_in(root / "tensorboard", r"events\.out\.tfevents\.[^/]*")
    yield from (path for path in events if re.search("time/(evaluation|iteration)", _start(path)))


def _start(path: Path) -> str:
    if not path.is_file() or path.is_symlink():
        return ""
    with suppress(PermissionError, FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1 << 20 if path.name == "config.yaml" else 1 << 14)
    return ""
