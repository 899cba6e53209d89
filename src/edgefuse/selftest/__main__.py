"""Runs layers on one device, and holds them to the `reference` backend's answers.

It reads a JSON request. For each batch of layers it prints a line that names them, and then one
with their outcomes.
"""

from __future__ import annotations

import json
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.device import devices_of
from edgefuse.dtypes import Array
from edgefuse.selftest.layers import ALL, SHORT, noise
from edgefuse.session.health import MARK, Outcome, identity
from edgefuse.sketch.values import operation

_TOLERANCE = 1e-4
"""For float32, as a share of the largest magnitude. Other types must be equal."""


def _difference(actual: Array, expected: Array) -> str:
    if actual.shape != expected.shape:
        return f"its shape is {actual.shape}, and must be {expected.shape}"
    wrong = actual != expected
    if expected.dtype == np.float32:
        wrong &= ~(abs(actual - expected) <= _TOLERANCE * abs(expected).max())
    if not wrong.any():
        return ""
    got, wanted = actual[wrong][0], expected[wrong][0]
    return f"{wrong.sum()} of {wrong.size} results differ, such as {got} for {wanted}"


def _run(device: ef.Device, names: Sequence[str], timing: bool) -> list[Outcome]:
    builder, feeds = ef.Builder(), []
    for name in names:
        layer = ALL[name]
        x = builder.input(f"input of {name}", layer.shape, layer.dtype)
        function: Callable[..., Any] = operation(layer.function)
        builder.output(name, function(x))
        feeds.append(noise(layer.shape, layer.dtype))
    expected = ef.load(builder.graph(), "reference", cache=False).run(feeds)
    try:
        model = ef.load(builder.graph(), device, cache=False)
        actual = model.run(feeds)
    except ef.DeviceError as error:
        return [Outcome(name, "refused", " ".join(str(error).split())[:300]) for name in names]
    outcomes = []
    for name in names:
        difference, seconds = _difference(actual[name], expected[name]), None
        if timing and ALL[name].is_timed:
            seconds = statistics.median(timeit.repeat(lambda: model.run(feeds), number=1, repeat=9))
        outcomes.append(Outcome(name, "wrong" if difference else "ok", difference, seconds))
    return outcomes


def _say(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def main(backend: str, device: str, is_short: bool, done: list[str]) -> None:
    found = next(x for x in devices_of(backend) if identity(x.target) == device)
    for names in [list(SHORT)] if is_short else [[name] for name in ALL]:
        if names[0] not in done:
            _say(running=names, total=len(SHORT if is_short else ALL))
            _say(outcomes=_run(found, names, not is_short))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
