"""Compiles the kernels on first use, and calls them with tensors."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

SWITCH = "RLHF_NO_CPP"
_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-std=c++17", "-mavx2", "-mfma", "-mtune=haswell", "-fopenmp", "-shared", "-fPIC")
# A build is named by its flags, so that hosts can share a home folder. `-march=native` would hide their differences.
_AVX512_FLAGS = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
_Array = ctypes.c_int64 * 10  # see arrays.h


@functools.cache
def cpu_capabilities() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def suits_this_machine() -> bool:
    return platform.system() == "Linux" and all(map(cpu_capabilities().get, ("avx2", "fma3")))


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and _library() is not None


def takes(tensor: Tensor, bf16_too: bool = False) -> bool:
    fits = tensor.dtype == torch.float32 or (bf16_too and tensor.dtype == torch.bfloat16)
    return fits and runs_on(tensor.device)


def takes_rows(*tensors: Tensor, bf16_too: bool = False) -> bool:
    return all(takes(tensor, bf16_too) and tensor.stride(-1) == 1 for tensor in tensors)


def call(kernel: str, *arguments: Tensor | float | None) -> int:
    """The kernels check nothing, so the caller must get shapes, dtypes and strides right."""
    function = getattr(_library(), kernel)
    function.restype = ctypes.c_int64
    return function(*map(_converted, arguments))


def _converted(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        unused = (0,) * (4 - argument.ndim)
        is_bf16 = argument.dtype == torch.bfloat16
        return _Array(argument.data_ptr(), is_bf16, *argument.shape, *unused, *argument.stride(), *unused)
    if argument is None:
        return None
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)


@functools.cache
def _library() -> ctypes.CDLL | None:
    if not suits_this_machine() or os.environ.get(SWITCH):
        return None
    try:
        return _load(avx512=bool(cpu_capabilities().get("avx512_vnni")))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()
        log.warning(
            "The CPU kernels could not be built, so PyTorch's slower ones run: %s. Install g++, or name a compiler "
            "in CXX. %s=1 skips the attempt.",
            next((line for line in cause if "error" in line), cause[-1] if cause else error),
            SWITCH,
        )
        return None


def _load(avx512: bool) -> ctypes.CDLL:
    flags = _FLAGS + _AVX512_FLAGS if avx512 else _FLAGS
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    version = _digest(repr([flags, platform.libc_ver(), *map(Path.read_bytes, sources)]).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlhf")

    def cache_path(build: Path) -> Path:
        return folder / f"kernels-{version}-{_digest(build.read_bytes())}.so"

    with contextlib.suppress(OSError):
        for kept in folder.glob(f"kernels-{version}-*.so"):
            if kept == cache_path(kept):  # loading a damaged one would crash the process
                return ctypes.CDLL(str(kept))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        log.info("The CPU kernels are built for this run only: %s. XDG_CACHE_HOME can name another folder.", error)
        workspace = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with workspace:
        built = Path(workspace.name, "kernels.so")
        command = [*shlex.split(os.environ.get("CXX") or "g++"), *flags, "-o", str(built), "-x", "c++", "-"]
        program = "".join(f'#include "{source.name}"\n' for source in sources if source.suffix == ".cpp")
        subprocess.run([*command, "-I", str(_SOURCES)], input=program, capture_output=True, text=True, check=True)
        library = ctypes.CDLL(str(built))
        if built.parent.parent == folder:
            built.replace(cache_path(built))  # atomic, so ranks can safely race to build it
        return library


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
