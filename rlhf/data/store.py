"""A list that lives in an unnamed temporary file, so that a data set does not have to fit in memory."""

import pickle
import tempfile
import weakref
from array import array
from typing import Generic, TypeVar

from rlhf.errors import InputError

T = TypeVar("T")


class DiskList(Generic[T]):
    """Arrow would want one type a column, and users' extra columns hold anything. Only this process sees the file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, item: T) -> int:
        """Returns the item's index."""
        data = pickle.dumps(item)
        self._file.seek(self._ends[-1])
        try:
            complete = self._file.write(data) == len(data)
        except OSError:
            complete = False
        if not complete:
            raise InputError(f"{tempfile.gettempdir()} has no room for the data. Point TMPDIR at a larger disk.")
        self._ends.append(self._ends[-1] + len(data))
        return len(self) - 1

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        size = self._ends[index + 1] - self._ends[index]
        self._file.seek(self._ends[index])
        return pickle.loads(self._file.read(size))
