"""A session's profile, in ONNX Runtime's form of the Trace Event Format. A kernel is a node."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from edgefuse.api.inspection import KernelProfile
from edgefuse.compat.onnxruntime._providers import BACKENDS, CPU

_MOST_EVENTS = 1_000_000
"""As in ONNX Runtime."""


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def add(self, name: str, start: int, kernels: Sequence[KernelProfile] = ()) -> None:
        """A step of the session that ends now. Its kernels are laid end to end inside it."""
        self._add("Session", name, start, time.time_ns() - start, {})
        providers = {backend: provider for provider, backend in BACKENDS.items()}
        for each in kernels:
            kernel, duration = each.kernel, round(each.seconds * 1e9)
            provider = providers.get(kernel.backend, CPU)
            details = {"op_name": kernel.name, "provider": provider, "nodes": list(kernel.nodes)}
            self._add("Node", f"{kernel.name}_kernel_time", start, duration, details)
            start += duration

    def _add(self, kind: str, name: str, start: int, duration: int, details: object) -> None:
        if len(self._events) < _MOST_EVENTS:
            where = {"cat": kind, "pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"dur": duration // 1000, "ts": (start - self.start) // 1000}
            self._events.append({**where, **when, "ph": "X", "name": name, "args": details})

    def write(self) -> str:
        Path(self._path).write_text(json.dumps(self._events), "utf-8")
        return self._path
