"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def trace_events(model: str, kernels: Sequence[Mapping[str, Any]]) -> bytes:
    """One run, with a track for each backend. Kernels lie end to end, at their median times."""
    tracks = {name: n + 1 for n, name in enumerate(dict.fromkeys(k["backend"] for k in kernels))}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": model}}]
    events += [
        {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": backend}}
        for backend, track in tracks.items()
    ]
    # Whole nanoseconds, as Perfetto counts: it drops a slice that overlaps the one before it.
    start = 0
    for kernel in kernels:
        duration = round(kernel["ms"] * 1e6)
        span = {"ts": start / 1e3, "dur": duration / 1e3, "tid": tracks[kernel["backend"]]}
        events.append({"ph": "X", "name": kernel["name"], "cat": "kernel", **span, "args": kernel})
        start += duration
    trace = {"traceEvents": [{"pid": 1, **event} for event in events], "displayTimeUnit": "ms"}
    return json.dumps(trace).encode()
