"""Checks the arguments that `ef.load` and `ef.compile` share."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from edgefuse.errors import InputError
from edgefuse.options import Options
from edgefuse.quotas import MAX_THREADS


def checked_options(precision: Any, fast_math: Any, fuse: Any, threads: Any, cores: int) -> Options:
    """Without a number of `threads`, there is one for each of the `cores`."""
    threads = min(cores, MAX_THREADS) if threads is None else threads
    if not (isinstance(threads, Integral) and 1 <= int(threads) <= MAX_THREADS):
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    if precision not in ("fp32", "fp16"):
        raise InputError(f'precision must be "fp32" or "fp16", not {precision!r}')
    return Options(precision, bool(fast_math), bool(fuse), int(threads))
