"""The ledger lists the files that runs wrote in a folder. No other file is ever moved, replaced or removed.

A name is listed before its file is written, so a killed run never takes its own files for the user's.
"""

import functools
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.errors import InputError, RunError
from rlhf.files import file_checksum, finish_folder, read_start, saved_files, sync, write_text
from rlhf.models.io.checkpoint import STATE, Checkpoint, Damaged, checkpoints_in
from rlhf.reporting import format_1

NAME = "rlhf_files.json"
_PARTIAL = "rlhf_files.partial"
_LEDGER_MARKER = '{\n "written_by": "rlhf-toolkit",'

# A file that starts with its marker is ours even if it is not listed. Most are written without the folder's lock.
MARKERS = {
    NAME: _LEDGER_MARKER,
    _PARTIAL: _LEDGER_MARKER,
    "report.html": "<!doctype html><!-- Written by rlhf-toolkit -->\n",
    "error.txt": "rlhf-toolkit stopped with this message:\n",
    ".trained_prompts": "Hashes of the prompts that this run of rlhf-toolkit trains on:\n",
    ".unfinished": "This run of rlhf-toolkit has not finished. The digest of what it was asked to do:\n",
}

# These grow or get edited, so a checksum cannot show whether the user has put another file in a listed one's place.
_STEP_LOG = r'\{"step": \d+, |\{"?[step": \d,]*$'  # a kill may truncate the first line
_EXPECTED_STARTS = {
    "config.yaml": r"(?s).*^output_dir: .*^optimizer:$.*^guards:$",
    "metrics.jsonl": _STEP_LOG,
    "samples.jsonl": _STEP_LOG,
    "rollouts.jsonl": r'\{"iteration": \d+, "group": |\{["a-z: \d,]{0,28}\Z',
}

# Keys are relative paths. Model files have a checksum, since people edit them. A key ending in / is a scratch folder.
Entries = dict[str, int | None]

# Checkpoints are written on another thread. A save between listing a file and creating it would drop its entry.
_lock = threading.RLock()


class Ledger:
    def __init__(self, root: Path) -> None:
        self.root, self.path = root, root / NAME

    def files(self) -> set[Path]:
        """The listed files that the user has not changed or replaced."""
        return {path for path, checksum in self._listed().items() if _is_intact(path, checksum, self.root)}

    def foreign(self, *places: Path) -> list[Path]:
        """The paths at or under `places` that no run is known to have written."""
        listed = self._listed() | {self.path: None}
        return [
            path
            for place in places
            for path in _leaves(place)
            if path not in listed or not _is_intact(path, listed[path], self.root)
        ]

    def require(self, place: Path) -> None:
        if foreign := self.foreign(place):
            raise RunError(
                f"{foreign[0]} is in the way, and no run wrote it. Move it, then continue with --train.resume true."
            )

    def claim(self, file: Path) -> Path:
        self.require(file)
        self.add(file)
        return file

    def create(self, file: Path) -> None:
        with _lock:
            self.claim(file).touch()

    def add(self, file: Path) -> None:
        """Lists a file without checking whose it is, as when a library has just created it."""
        self._save({self._key(file): None})

    def write(self, file: Path, text: str) -> None:
        self.require(file)
        partial = free_name(file.with_suffix(".partial"))
        self._save({self._key(file): None, self._key(partial): None})
        write_text(file, text, partial)
        self._prune()

    @contextmanager
    def scratch(self, wanted: Path) -> Iterator[Path]:
        """Yields an empty folder, and removes what is left in it afterwards."""
        if f"{self._key(wanted)}/" in self._entries():
            self.remove(wanted)
        folder = free_name(wanted)
        try:
            with _lock:
                self._save({f"{self._key(folder)}/": None})
                folder.mkdir(parents=True)
            yield folder
        finally:
            with suppress(OSError):  # the next run removes it
                self.remove(folder)

    def publish(self, scratch: Path, final: Path, checksums: bool) -> None:
        """Replaces `final` with a finished scratch folder. A kill never leaves an incomplete folder at `final`."""
        finish_folder(scratch)
        written = {self._key(path): _checksum(path) if checksums else None for path in _leaves(scratch)}
        self._save(written, without=f"{self._key(scratch)}/")
        self.require(final)
        with _lock:
            previous, new = free_name(final.with_name(f"{final.name}.previous")), self._moved(scratch, final)
            # Nothing is written between the two renames, so the ledger must be valid before, between and after.
            self._save(new | dict.fromkeys(self._moved(final, final)) | self._moved(final, previous))
            try:
                if os.path.lexists(final):
                    final.rename(previous)
                scratch.rename(final)
            finally:
                if os.path.lexists(previous) and not os.path.lexists(final):
                    previous.rename(final)
            self._prune(new)
        with suppress(OSError):  # some network disks cannot sync a folder
            sync(final.parent)
        with suppress(OSError):  # the next run removes it
            self.remove(previous)

    def move(self, folder: Path, wanted: Path) -> Path:
        """Renames a folder to `wanted`, or to a name like it if that is taken."""
        self.require(folder)
        target = free_name(wanted)
        with _lock:
            self._save(self._moved(folder, target))
            folder.rename(target)
        self._prune()
        return target

    def discard(self, folder: Path) -> None:
        """Renames a folder and then removes it, so that a kill leaves no incomplete one under its name."""
        if os.path.lexists(folder):
            self.remove(self.move(folder, folder.with_name(f"{folder.name}.removing")))

    def remove(self, place: Path) -> None:
        """Removes the runs' files at or under `place`, and the folders that this empties."""
        ours, was_folder = set(_leaves(place)) - set(self.foreign(place)), place.is_dir()
        for path in ours:
            path.unlink()
        emptied = {parent for path in ours for parent in path.parents if parent.is_relative_to(place)}
        for folder in sorted(emptied | {place}, reverse=True):
            with suppress(OSError):  # it is not an empty folder
                folder.rmdir()
        if ours or was_folder:
            self._prune()

    def _moved(self, folder: Path, target: Path) -> Entries:
        """The entries of a folder's files, as they would be under `target`."""
        listed = self._listed()
        return {self._key(target / path.relative_to(folder)): listed[path] for path in _leaves(folder)}

    def _prune(self, entries: Entries | None = None) -> None:
        """Drops the entries of files that are gone. Stale entries are harmless, so a full disk is ignored."""
        with suppress(OSError):
            self._save(entries or {})

    def _key(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _entries(self) -> Entries:
        entries: Entries | None = None
        if has_marker(self.path):
            with suppress(ValueError, KeyError):
                entries = json.loads(self.path.read_bytes())["files"]
        if entries is None:
            entries = dict.fromkeys(map(self._key, format_1.run_files(self.root)))
        marked = [name for name in MARKERS if name != NAME and has_marker(self.root / name)]
        if (partial := self.root / _PARTIAL).is_file() and not partial.stat().st_size:  # left by a kill
            marked.append(_PARTIAL)
        for folder in checkpoints_in(self.root / "checkpoints"):
            if self._key(folder / STATE) not in entries:  # it was restored from a backup, and lists its own files
                with suppress(Damaged, InputError, LookupError):
                    if (checkpoint := Checkpoint.open(folder)).round == int(folder.name):
                        marked += [self._key(folder / name) for name in (STATE, *checkpoint.state["files"])]
        return dict.fromkeys(marked) | entries

    def _listed(self) -> dict[Path, int | None]:
        listed: dict[Path, int | None] = {}
        for key, checksum in self._entries().items():
            path = self.root / key
            if ".." not in Path(key).parts and not Path(key).is_absolute():
                listed |= dict.fromkeys(saved_files(path)) if key.endswith("/") else {path: checksum}
        return listed

    def _save(self, added: Entries, without: str = "") -> None:
        with _lock:
            self.require(self.path)
            present = {key: value for key, value in self._entries().items() if (self.root / key).exists()}
            present.pop(without, None)
            self.root.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"written_by": "rlhf-toolkit", "files": present | added}, indent=1)
            write_text(self.path, text, free_name(self.path.with_suffix(".partial")))


def has_marker(path: Path, name: str | None = None) -> bool:
    """Whether the file starts with the marker for `name`, which defaults to its own name."""
    name = name or path.name
    return read_start(path).startswith(MARKERS[name]) or (name == "report.html" and format_1.is_report(path))


def free_name(path: Path) -> Path:
    names = itertools.chain([path], (path.with_name(f"{path.name}-{number}") for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _checksum(path: Path) -> int:
    status = path.stat()
    return _cached_checksum(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _cached_checksum(path: Path, *version: int) -> int:
    return file_checksum(path)


def _is_intact(path: Path, checksum: int | None, root: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.parent == root and path.stat().st_size:
        if path.name in MARKERS:
            return has_marker(path)
        if pattern := _EXPECTED_STARTS.get(path.name):
            start = read_start(path, 1 << 20) if path.name == "config.yaml" else read_start(path)
            return bool(re.match(pattern, start, re.MULTILINE))
    return checksum is None or checksum == _checksum(path)


def _leaves(place: Path, nested: bool = False) -> Iterator[Path]:
    """Yields the files, links and empty subfolders at or under `place`."""
    if place.is_dir() and not place.is_symlink():
        children = sorted(place.iterdir())
        if nested and not children:
            yield place
        for child in children:
            yield from _leaves(child, nested=True)
    elif os.path.lexists(place):
        yield place
