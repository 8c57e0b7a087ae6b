"""A list that lives in a file, so that a data set does not have to fit in memory."""

import copy
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Generic, Self, TypeVar

from rlhf.errors import InputError

T = TypeVar("T")


class DiskList(Generic[T]):
    """Items are pickled, since Arrow needs one type per column and users' extra columns can hold anything."""

    def __init__(self, file: BinaryIO | None = None, ends: Iterable[int] = (0,)) -> None:
        """Creates an empty list in an unnamed temporary file, or opens the one that `file` already holds."""
        self.file: BinaryIO = file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.ends, self._unwritten = array("q", ends), bytearray()
        self._parent: Self | None = None  # keeps the file open while a slice is in use
        weakref.finalize(self, self.file.close)

    def append(self, item: T) -> int:
        """Returns the item's index."""
        data = pickle.dumps(item)
        self._unwritten += data
        self.ends.append(self.ends[-1] + len(data))
        if len(self._unwritten) > 1 << 18:
            self.flush()
        return len(self) - 1

    def part(self, start: int, stop: int) -> Self:
        """Returns a read-only slice."""
        self.flush()
        part = copy.copy(self)
        part.ends, part._parent = self.ends[start : stop + 1], self
        return part

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> T:
        self.flush()
        self.file.seek(self.ends[index])
        return pickle.loads(self.file.read(self.ends[index + 1] - self.ends[index]))

    def flush(self) -> None:
        try:
            while self._unwritten:
                self.file.seek(0, os.SEEK_END)
                del self._unwritten[: self.file.write(self._unwritten)]
        except OSError:
            raise InputError(
                f"{tempfile.gettempdir()} has no room for the data. Point TMPDIR at a larger disk."
            ) from None
