"""One job in a process of its own: `python -m benchmarks.applications.jobs NAME FOLDER S OUT`."""

import pickle
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.applications import packages, replays


def record(name, folder, seconds):
    """The first results, the time from the first import to them, and the job's median time."""
    start = time.perf_counter()
    job = {**vars(packages), **vars(replays)}[name](folder)
    results = job()
    started, times = time.perf_counter(), []
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    processor = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    results = [np.asarray(x).tolist() for x in results]  # The reader may have another NumPy.
    end = time.perf_counter() + seconds
    while (before := time.perf_counter()) < end:
        job()
        times.append(time.perf_counter() - before)
    median = statistics.median(times) if times else None
    return {"results": results, "start": started - start, "processor": processor, "job": median}


if __name__ == "__main__":
    name, folder, seconds, output = sys.argv[1:]
    Path(output).write_bytes(pickle.dumps(record(name, Path(folder), float(seconds))))
