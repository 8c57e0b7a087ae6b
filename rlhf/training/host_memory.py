"""How much more host memory this process may use. Under Slurm or in a container, a cgroup sets that limit."""

from contextlib import suppress
from pathlib import Path

import psutil

# For cgroup v2 and v1: the folder, the file with the limit, and the counters of memory that cannot be reclaimed.
_CGROUPS = {"": ("memory.max", ("anon", "shmem")), "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem"))}


def free_host_memory(root: Path = Path("/")) -> int:
    available, lines = [psutil.virtual_memory().available], []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, kind, name in (line.split(":", 2) for line in lines):
        for group in (Path(name[1:]), *Path(name[1:]).parents) if kind in _CGROUPS else ():
            folder, (limit, counters) = root / "sys/fs/cgroup" / kind / group, _CGROUPS[kind]
            with suppress(OSError, ValueError):  # a group with no limit says "max"
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                available.append(int((folder / limit).read_text()) - sum(int(used.get(key, 0)) for key in counters))
    return min(available)
