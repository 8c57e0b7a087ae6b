"""Imports the user's own code, which a config names by its file or module."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import textwrap
import traceback
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import InputError, brief, suggest

_imported: dict[tuple[Path, bytes], ModuleType] = {}  # by each file's path and content


def import_callable(reference: str, kind: str, arguments: Sequence[str]) -> Callable[..., Any]:
    """Imports a function or class, and checks that it accepts `arguments` by position."""
    found = import_named(reference, kind)
    try:
        inspect.signature(found).bind(*arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {kind} `{reference}` must take ({', '.join(arguments)}): {error}.") from None
    return found


def import_named(reference: str, kind: str) -> Any:
    """Imports `file.py:name` or `package.module:name`."""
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


def source_checksum(code: Callable[..., Any]) -> int | None:
    """Checksums the file that a config named, or else just the function or class. Built-in code gives None."""
    code = getattr(code, "func", code)  # unwraps a `functools.partial`
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    if (module := getattr(code, "__module__", None) or "").startswith(("rlhf.", "reward_models.")):
        return None
    with suppress(OSError, TypeError, SyntaxError):
        files = [source for (_, source), own in _imported.items() if own is sys.modules.get(module)]
        source = files[-1] if files else textwrap.dedent(inspect.getsource(code))
        return zlib.crc32(ast.unparse(ast.parse(source)).encode())  # so that comments and layout do not count
    return None


def _import_module(name: str) -> ModuleType:
    make_importable(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Uses the file's own module name if it is free, so that relative imports and spawned processes work."""
    path = path.resolve()
    source = path.read_bytes()
    # Each file is imported once, since importing it may load a model.
    if (path, source) not in _imported:
        root, has_relative_imports = path.parent, re.search(rb"(?m)^\s*from\s+\.", source)
        while (root / "__init__.py").is_file() or (has_relative_imports and root == path.parent != root.parent):
            root = root.parent
        make_importable(path.parent)
        make_importable(root)
        root = root if has_relative_imports else path.parent  # a package's `__init__` may need what is not installed
        top, *inner = (part.replace(".", "_") for part in path.relative_to(root).with_suffix("").parts)
        if not _resolves_to(top, root / top if inner else path):
            place = root / path.relative_to(root).parts[0]
            top = "rlhf_plugin_" + hashlib.sha256(bytes(place)).hexdigest()[:12]
            if inner:
                package = ModuleSpec(top, None, is_package=True)
                package.submodule_search_locations = [str(place)]
                sys.modules.setdefault(top, importlib.util.module_from_spec(package))
        _imported[path, source] = _execute_module(".".join([top, *inner]).removesuffix(".__init__"), path)
    return _imported[path, source]


def _resolves_to(name: str, place: Path) -> bool:
    """Whether importing `name` would give that file or folder."""
    importlib.invalidate_caches()
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module of that name is loaded, and has no spec
        return False
    found = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return {Path(each).resolve() for each in found} == {place}


def _execute_module(name: str, path: Path) -> ModuleType:
    if name.rpartition(".")[0]:
        importlib.import_module(name.rpartition(".")[0])
    if name in sys.modules and not any(path == known for known, _ in _imported):
        return sys.modules[name]  # the user's own code has imported it
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # the loader's cache can miss a quick edit
    except BaseException:
        del sys.modules[name]
        raise
    return module


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
