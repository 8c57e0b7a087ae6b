"""Picks the files of a folder by their names."""

import logging
import re
from pathlib import Path

from rlhf.config.schema import Dataset
from rlhf.errors import InputError, excerpt

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".arrow", ".xlsx")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "metadata.json", "state.json")
_SPLIT_WORD = re.compile(
    r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:(?P<train>train(?!s(?!et)))|(?P<test>test)|(?P<validation>val(?:id(?:ation)?)?)"
    r"|(?P<dev>dev)|(?P<eval>eval(?:uation)?)|(?P<holdout>h[eo]ld[-_ ]?out))(?:ing)?(?:set|data)?s?(?-i:(?![a-z]))",
    re.IGNORECASE,
)


def uncompressed(path: Path) -> Path:
    return path.with_name(re.sub(r"(?<=.)\.(gz|zst)$", "", path.name.lower())) if path.name else path


def split_names(spec: Dataset) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in spec.split.split("+"))) if spec.split else []


def held_out(name: str) -> bool:
    return _split_of(name) not in (None, "train")


def data_files(folder: Path, spec: Dataset, only_named: bool = False) -> list[Path]:
    """Returns the files to read. With `only_named`, as in release 0.1, a "train" or "trains" file hides others."""
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file()]
    found = [path for path in paths if not any(part.startswith((".", "~$")) for part in path.parts)]
    files = [file for file in found if uncompressed(file).suffix in SUFFIXES and _named(file, spec.subset)]
    if spec.split:
        parts = {name: [file for file in files if _in_split(file, name)] for name in split_names(spec)}
    else:
        usable = [file for file in files if not held_out(str(file))] or (files if spec.use == "eval" else [])
        # Beside structured files, text files are READMEs and licences.
        structured = [file for file in files if uncompressed(file).suffix != ".txt"]
        others = [file for file in usable if file in structured] if structured else usable
        as_named = {file: Path(re.sub(r"(?i)(?<=train)s", "", str(file))) if only_named else file for file in files}
        named = [file for file in files if _in_split(as_named[file], "train")]
        kinds = {uncompressed(file).suffix for file in named}
        unnamed = [file for file in others if file not in named and uncompressed(file).suffix in kinds]
        if unnamed := [file for file in unnamed if file.name not in _NOT_DATA and not only_named]:
            raise InputError(
                f"{folder}: the name of {_listed(named)} says that it is for training, and that of {_listed(unnamed)} "
                "says nothing. Set `split: train` to read only the former, or list the files under `datasets`."
            )
        parts = {"train": named or others}
    if missing := [name for name, part in parts.items() if not part]:
        raise InputError(
            f"{folder}: holds no data file for the split `{missing[0]}`{' and this `subset`' if spec.subset else ''}, "
            f"only {_listed(found)}. Set `split`, or give one file. The known endings are {', '.join(SUFFIXES)}."
        )
    files = list(dict.fromkeys(file for part in parts.values() for file in part))
    originals = {uncompressed(file).with_suffix("") for file in files if not _may_be_a_copy(file)}
    files = [file for file in files if not (_may_be_a_copy(file) and uncompressed(file).with_suffix("") in originals)]
    if skipped := sorted(set(found) - set(files)):
        log.warning("%s: reading %d of %d files, and not %s.", folder, len(files), len(found), _listed(skipped))
    return [folder / file for file in files]


def _may_be_a_copy(file: Path) -> bool:
    """Whether the file may duplicate another, such as a workbook beside its CSV or an archive beside its content."""
    return file.suffix.lower() in (".arrow", ".xlsx", ".zst", ".gz")


def _split_of(name: str) -> str | None:
    """Returns the split that a name indicates. The last split word wins, as in train_test_split/test.csv."""
    return [None, *(found.lastgroup for found in _SPLIT_WORD.finditer(name))][-1]


def _in_split(file: Path, name: str) -> bool:
    if _SPLIT_WORD.fullmatch(name):
        return _split_of(str(file)) == _split_of(name)
    return bool(name) and _named(file, name) and (held_out(name) or not held_out(str(file)))


def _named(file: Path, word: str | None) -> bool:
    return not word or bool(re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", str(file), re.IGNORECASE))


def _listed(files: list[Path]) -> str:
    return excerpt(", ".join(map(str, files)), 300) or "hidden files or none"
