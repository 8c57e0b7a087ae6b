"""Imports the user's own code, which a config names by its file or module."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import InputError, brief, suggest


def import_callable(reference: str, kind: str, arguments: Sequence[str]) -> Callable[..., Any]:
    """A function or class that can be called with `arguments`, by position."""
    found = import_named(reference, kind)
    try:
        inspect.signature(found).bind(*arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {kind} `{reference}` must take ({', '.join(arguments)}): {error}.") from None
    return found


def import_named(reference: str, kind: str) -> Any:
    """From `file.py:name` or `package.module:name`."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise InputError(f"The {kind} `{reference}` should be written `file.py:name` or `module:name`.")
    path = Path(location).expanduser()
    if location.endswith(".py") and not path.is_file():
        raise InputError(f"The {kind} `{reference}`: there is no file {path.absolute()}.")
    try:
        found: Any = _import_file(path) if location.endswith(".py") else _import_module(location)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        line = f" on line {frames[-1].lineno}" if frames else ""
        raise InputError(f"The {kind} `{reference}`: importing it failed{line} with {brief(error)}.") from None
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_") and callable(getattr(found, known))]
            raise InputError(f"The {kind} `{reference}`: {location} has no `{part}`. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Two names from one file share it, since it may load a model when imported.
    name = "rlhf_plugin_" + hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()[:12]
    if name not in sys.modules:
        _make_importable(path.resolve().parent)
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
