"""Loads a model in a new process, and times its run on each of a series of feeds."""

import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Record:
    load: float
    """Seconds, with the import of the runtime and of the application, but not of NumPy."""
    runs: list
    compiled: int
    """How many of the runs compiled."""
    outputs: list
    peak_megabytes: float


def replay(opener, runtime, path, feeds, cache):
    """`opener(runtime, path)` loads, and gives the function that takes a feed."""
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job"), Path(folder, "result")
        with job.open("wb") as file:
            for item in ((opener, runtime, path), *feeds, None):
                pickle.dump(item, file)
        command = [sys.executable, "-m", __name__, job, result]
        environment = {**os.environ, "EDGEFUSE_CACHE": str(cache)}
        subprocess.run(command, env=environment, check=True)
        return Record(*pickle.loads(result.read_bytes()))


def peak_megabytes():
    # Not `ru_maxrss`, which starts from the parent's. Some sandboxes do not give this line.
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else math.nan


def _work(job):
    opener, runtime, path = pickle.load(job)
    start = time.perf_counter()
    run = opener(runtime, path)
    load, runs, compiled, outputs = time.perf_counter() - start, [], 0, []
    while (feed := pickle.load(job)) is not None:
        reports, start = len(runtime.compiles), time.perf_counter()
        outputs.append(run(feed))
        runs.append(time.perf_counter() - start)
        compiled += len(runtime.compiles) > reports
        del feed  # Or two feeds would count towards the peak.
    return load, runs, compiled, outputs, peak_megabytes()


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as job:
        Path(sys.argv[2]).write_bytes(pickle.dumps(_work(job)))
