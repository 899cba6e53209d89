"""One case: loads and runs a file under caps on memory and time, and says what came of it."""

import math
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

import edgefuse as ef
from edgefuse.importers import Request, open_model

FINE = "ran", "refused at load", "refused at run", "too large to feed", "endless loop stopped"
CPU_SECONDS = 10
MEMORY_BYTES = 1 << 29
_MOST_FED = 1 << 17
_LOOPS = {"WHILE", "STABLEHLO_WHILE", "WHILE_LOOP", "Loop"}


def cap_process():
    """The memory cap is on top of what the process has now. Ctrl-C comes when time is up."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = data_pages * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    warnings.simplefilter("ignore")


def _feed(rng, spec):
    shape = [n if isinstance(n, int) else 2 for n in spec.shape or ()]
    if math.prod(max(n, 1) for n in shape) > _MOST_FED:
        return None
    # Small numbers pass for indices and sizes. Now and then come ones that cannot.
    low, high = (0, 3) if rng.random() < 0.8 else (-(1 << 31), 1 << 31)
    return (
        np.asarray(rng.uniform(low, high, shape))
        .astype(np.int64 if "int" in spec.dtype.name else float)
        .astype(spec.dtype)
    )


def _load_and_run(rng, data, backend):
    try:
        model = ef.load(data, backend, cache=False, threads=1)
        dict(open_model(memoryview(data), Request()).metadata)
    except ef.InternalError:
        raise
    except ef.Error:
        return "refused at load"
    feeds = [_feed(rng, spec) for spec in model.inputs]
    if any(x is None for x in feeds):
        return "too large to feed"
    try:
        model.run(feeds)
    except ef.InternalError:
        raise
    except ef.Error:
        return "refused at run"
    return "ran"


def _where(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if "/edgefuse/" in f.filename), frames[-1])
    return f"{frame.filename.rpartition('/edgefuse/')[2]}:{frame.name}"


def attempt(rng, data, backend):
    """One of FINE, or the kind of fault. Code that ignores Ctrl-C is killed with the process."""
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2 * CPU_SECONDS, hard))
    signal.alarm(60 * CPU_SECONDS)  # A deadlock uses no processor time.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return _load_and_run(rng, data, backend)
    except KeyboardInterrupt as error:
        loops = _LOOPS.intersection(open_model(memoryview(data), Request()).operators)
        return "endless loop stopped" if loops else f"hang in {_where(error)}"
    except Exception as error:
        fault = error
        while isinstance(fault, ef.InternalError):
            fault = fault.__cause__
        return f"{type(fault).__name__} in {_where(fault)}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
