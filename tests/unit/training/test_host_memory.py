from pathlib import Path

import pytest

from rlhf.training.host_memory import free_host_memory


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.stat": "anon 1",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/memory.stat": "anon 200\nfile 700\nshmem 100",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 300\ntotal_cache 700",
        },
    ],
)
def test_the_limit_of_a_job_or_a_container_counts_and_its_cache_does_not(files):
    assert free_host_memory(Path()) > 1 << 20
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert free_host_memory(Path()) == 700
