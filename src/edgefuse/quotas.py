"""How much of the machine this process may use."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edgefuse import system
from edgefuse.errors import DeviceError

MAX_THREADS = 256
_ROOT = Path("/")
_ALWAYS_FITS = 1 << 24
"""Bytes for which it is not worth asking the system."""


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in both versions."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def usable_cpus(root: Path = _ROOT) -> int:
    """The processors that this process may run on, and that its container's quota pays for."""
    counts = [system.allowed_cpus()]
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            # Rounded down: threads that wait for one another all stall when one is throttled.
            counts.append(max(1, int(words[0]) // int(words[1])))
    return min(counts)


def free_memory(root: Path = _ROOT) -> float:
    """An upper bound on the bytes that can still be had, or infinity if the system gives none."""
    words = _words(root / "proc/meminfo")
    kilobytes = [
        int(words[words.index(key) + 1]) for key in ("MemAvailable:", "SwapFree:") if key in words
    ]
    bounds = [1024 * sum(kilobytes) if kilobytes else math.inf]
    for group in _control_groups(root, "memory"):
        limits = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        bounds += [int(limit) for limit in limits if limit.isdigit()]
    return min(bounds)


def refuse_if_over(nbytes: int, free: Callable[[], float], what: str, where: str) -> None:
    if nbytes > _ALWAYS_FITS and nbytes > (most := free()):
        raise DeviceError(
            f"{what} needs {nbytes:,} bytes, and {where} has at most {int(most):,} to give"
        )


@contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DeviceError(f"the host has too little memory to {purpose}: {error}") from error


def return_freed_memory() -> None:
    """Collects cycles, and has the C library give the system what it would keep for later."""
    gc.collect()
    system.trim_heap()
