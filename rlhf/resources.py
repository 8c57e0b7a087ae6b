"""The machine's limits: its cores, and a full disk or too many open files behind any library's error."""

import errno
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_SPARE_DESCRIPTORS = 24
_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_spare: list[int] = []


def usable_cores() -> int:
    """Returns the physical cores that this process may use. A container may be allowed fewer than it sees."""
    import psutil  # every command imports this file, and few need it

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    with suppress(OSError, ValueError):  # the quota is `max` if there is none
        quota, period = map(int, _QUOTA.read_bytes().split())
        cores = min(cores, quota // period)
    return cores


def os_error_of(error: BaseException) -> OSError | None:
    """Returns the OS error, if any. safetensors and tokenizers report it only in their message."""
    if found := not isinstance(error, OSError) and re.search(r"\(os error (\d+)\)", str(error)):
        return OSError(int(found[1]), os.strerror(int(found[1])))
    return error if isinstance(error, OSError) else None


def lack_of_descriptors(error: BaseException | None) -> OSError | None:
    """Returns the cause, if it was too many open files. Libraries often report that as a missing file."""
    seen = []
    while error and error not in seen:
        seen.append(error)
        if (cause := os_error_of(error)) and cause.errno in _NO_DESCRIPTORS:
            return cause
        error = error.__cause__ or error.__context__
    return None


def advice_for(error: OSError) -> str:
    if error.errno in DISK_FULL:
        return "Free some disk space."
    if error.errno not in _NO_DESCRIPTORS:
        return "Check the disk and the permissions."
    commonest = "".join(f" {count} of the open files are {name}." for name, count in _open_files().most_common(1))
    return f"Close the files that a reward, tool or environment leaves open, or raise `ulimit -n`.{commonest}"


@contextmanager
def tolerating(*kinds: type[BaseException]) -> Iterator[None]:
    """Like `suppress`, for a file that may be absent. An error from too many open files is still raised."""
    try:
        yield
    except kinds as error:
        if lack_of_descriptors(error):
            raise


@contextmanager
def holding_spare_descriptors() -> Iterator[None]:
    """Reserves file descriptors, so that a run can release them and save if the user's code leaks the rest."""
    try:
        _spare.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE_DESCRIPTORS))
        yield
    finally:
        release_spare_descriptors()


def release_spare_descriptors() -> None:
    while _spare:
        os.close(_spare.pop())


def _open_files() -> Counter[str]:
    """Counts open files by name, on Linux. It probes each number, since listing /proc/self/fd needs a descriptor."""
    names = Counter[str]()
    for descriptor in set(range(1 << 16)).difference(_spare):
        with suppress(OSError):
            names[re.sub(r":\[\d+\]$", "s", os.readlink(f"/proc/self/fd/{descriptor}"))] += 1
    return names
