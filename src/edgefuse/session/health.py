"""Whether a GPU's driver computes correctly, as `edgefuse.selftest` finds in another process."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from edgefuse import progress, system
from edgefuse.cache import Store, key_of
from edgefuse.runtime.driver import Driver
from edgefuse.target import Target

MARK = "edgefuse-selftest:"
"""Starts each line of the child's, since drivers print lines of their own."""
_ARGUMENTS = ("-m", "edgefuse.selftest")
_PATIENCE = 120
"""Seconds for one step. A small board may take many to build its kernels."""
_faults: dict[str, str] = {}


class Outcome(NamedTuple):
    name: str
    verdict: Literal["ok", "wrong", "crashed", "hung", "refused", "not run"]
    """The driver is at fault for "wrong", "crashed" and "hung". A refusal misleads nobody."""
    detail: str = ""
    seconds: float | None = None

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("wrong", "crashed", "hung")


def identity(target: Target) -> str:
    return f"{target.name}; {target.version}"


def fault_of(driver: Driver, store: Store | None) -> str:
    """What the short check finds wrong, if anything. It runs only if its result can be kept."""
    key = _key(driver)
    if store is None or not driver.target.has_work_groups:
        return ""
    if key not in _faults:
        saved = store.read("checks", key)
        if saved:
            _faults[key] = json.loads(saved)
        elif store.write("checks", key, []):
            with progress.shown():
                check(driver, store, is_short=True)
    return _faults.get(key, "")


def check(driver: Driver, store: Store | None, *, is_short: bool = False) -> list[Outcome]:
    """After a crash or a hang, another process goes on with the layers that are left."""
    outcomes: list[Outcome] = []
    while True:
        request = {
            "backend": driver.backend,
            "device": identity(driver.target),
            "is_short": is_short,
            "done": [outcome.name for outcome in outcomes],
        }
        found = list(_from_child(request, f"checking {driver.name}"))
        outcomes += found
        if is_short or not found or found[-1].verdict not in ("crashed", "hung"):
            break
    key, first = _key(driver), next((x for x in outcomes if x.is_fault), None)
    _faults[key] = "" if first is None else _described(driver, first)
    if store and (first or all(outcome.verdict != "not run" for outcome in outcomes)):
        store.write("checks", key, [json.dumps(_faults[key]).encode()])
    return outcomes


def _key(driver: Driver) -> str:
    return key_of("check", driver.backend, identity(driver.target))


def _described(driver: Driver, outcome: Outcome) -> str:
    what = f"gave wrong {outcome.name}" if outcome.verdict == "wrong" else outcome.verdict
    return (
        f"the driver of {driver.target.label} failed a test with known answers: it {what}. "
        "`edgefuse devices --check` gives a report."
    )


def _from_child(request: dict[str, Any], title: str) -> Iterator[Outcome]:
    package = str(Path(__file__).parents[2])
    if getattr(sys, "frozen", False) or not Path(sys.executable).name.startswith("python"):
        yield Outcome("starting", "not run", "this program embeds Python, and cannot start another")
        return
    try:
        child = subprocess.Popen(
            [sys.executable, *_ARGUMENTS, json.dumps(request)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=package,  # So that it imports this copy, and none of the caller's own files.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            text=True,
            errors="replace",
        )
    except OSError as error:
        yield Outcome("starting", "not run", str(error))
        return
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True).start()
    running: list[str] = []
    done, last = len(request["done"]), ""
    try:
        while (line := lines.get(timeout=_PATIENCE)) is not None:
            if not line.startswith(MARK):
                last = line.strip() or last
                continue
            message = json.loads(line.removeprefix(MARK))
            if running := message.get("running", []):
                progress.report(title, done, message["total"])
                done += len(running)
            yield from (Outcome(*fields) for fields in message.get("outcomes", []))
        status = child.wait(_PATIENCE)
        # Any other end, as by a lack of memory, says nothing about the driver.
        if running and (crash := system.crash_of(status)):
            yield from (Outcome(x, "crashed", crash) for x in running)
        elif running or (status and not done):
            yield Outcome(", ".join(running) or "starting", "not run", last[:300])
    except (queue.Empty, subprocess.TimeoutExpired):
        yield from (Outcome(name, "hung", f"no answer in {_PATIENCE} s") for name in running)
    finally:
        child.kill()
        threading.Thread(target=child.wait, daemon=True).start()  # A hung driver may not let go.


def _forward(stream: IO[str], lines: queue.SimpleQueue[str | None]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(None)
