"""Calls of the CUDA driver API that raise when they fail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as api

from edgefuse.errors import DeviceError

__all__ = ["STREAM", "api", "call"]

STREAM = api.CUstream(api.CU_STREAM_PER_THREAD)
"""Threads do not wait for one another, and all wait for work in the legacy default stream."""


def call(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, if it has one."""
    result = function(*args)
    if result[0]:
        message = api.cuGetErrorString(result[0])[1] or b"unknown error"
        raise DeviceError(f"{function.__name__} failed: {message.decode()} ({result[0].name})")
    return result[-1]
