import math
import os

import pytest

from edgefuse.quotas import free_memory, usable_cpus

V2, V1 = "0::/pod/app\n", "4:memory:/pod\n3:cpu,cpuacct:/pod\n"


def system(root, groups, files):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 6),
        (V2, {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "250000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "6400000 100000"}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_threads_respect_affinity_and_quotas(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert usable_cpus(system(tmp_path, groups, files)) == expected


def test_free_memory(tmp_path):
    assert free_memory(tmp_path) == math.inf
    system(tmp_path, V2, {"../../../proc/meminfo": "MemAvailable: 30 kB\nSwapFree: 2 kB\n"})
    assert free_memory(tmp_path) == 32 << 10
    assert free_memory(system(tmp_path, V2, {"pod/memory.max": "9000"})) == 9000
    assert free_memory(system(tmp_path, V1, {"memory/memory.limit_in_bytes": "70"})) == 70
