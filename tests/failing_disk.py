"""A disk that fills up, or a process that runs out of descriptors, at a chosen operation in one folder."""

import builtins
import errno
import io
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
from safetensors import SafetensorError


class FailingDisk:
    """Counts the operations under `folder` that could fail with `code`, and fails `count` of them from `first` on."""

    def __init__(self, folder, code, first=sys.maxsize, count=sys.maxsize):
        self.folder, self.code, self.first, self.count = str(Path(folder).absolute()), code, first, count
        self.operations, self.failures = 0, 0

    def fails(self, path):
        if not isinstance(path, str | os.PathLike) or not os.path.abspath(path).startswith(self.folder):
            return False
        self.operations += 1
        fails = self.first <= self.operations < self.first + self.count
        self.failures += fails
        return fails

    def error(self):
        return OSError(self.code, os.strerror(self.code))

    @contextmanager
    def installed(self):
        is_full, paths = self.code == errno.ENOSPC, {}
        real_open, real_os_open, real_sync, real_save = io.open, os.open, os.fsync, safetensors.torch.save_file

        def guarded(function):
            def call(path, *arguments, **options):
                if self.fails(path):
                    raise self.error()
                return function(path, *arguments, **options)

            return call

        def open_file(path, mode="r", *arguments, **options):
            file = (real_open if is_full else guarded(real_open))(path, mode, *arguments, **options)
            return _FillingFile(file, path, self) if is_full and set(mode) & set("wax") else file

        def open_descriptor(path, *arguments, **options):
            descriptor = (real_os_open if is_full else guarded(real_os_open))(path, *arguments, **options)
            paths[descriptor] = path
            return descriptor

        def sync(descriptor):
            guarded(lambda _: real_sync(descriptor))(paths.get(descriptor) if is_full else None)

        def save_file(tensors, path, *arguments, **options):
            real_save(tensors, path, *arguments, **options)
            if self.fails(path):
                os.truncate(path, 100)
                raise SafetensorError(
                    f"Error while serializing: I/O error: {self.error().strerror} (os error {self.code})"
                )

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(io, "open", open_file)
            patch.setattr(builtins, "open", open_file)
            patch.setattr(os, "open", open_descriptor)
            patch.setattr(os, "fsync", sync)
            for name in ("rename", "replace") if is_full else ("listdir", "scandir"):
                patch.setattr(os, name, guarded(getattr(os, name)))
            patch.setattr("rlhf.training.checkpoints.store.save_file", save_file)
            patch.setattr("transformers.modeling_utils.safe_save_file", save_file)
            yield self


class _FillingFile:
    """A write that fails leaves its first half in the file."""

    def __init__(self, file, path, disk):
        self._file, self._path, self._disk = file, path, disk

    def write(self, data):
        if self._disk.fails(self._path):
            self._file.write(data[: len(data) // 2])
            raise self._disk.error()
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
