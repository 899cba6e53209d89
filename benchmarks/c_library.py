"""Measures a model's exported C library beside `ef.load`: its size, its start and its speed.

    python -m benchmarks.c_library mobilenet_v2_int8.tflite [--threads 1 2]

The model must have fixed shapes. The two take turns, and their answers must be the same bits.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import edgefuse as ef

_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include "net.h"

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Writes the outputs of the first run, and then the seconds of each of argv[1] more. */
int main(int argc, char **argv) {
    void *inputs[NET_INPUTS], *outputs[NET_OUTPUTS];
    net_t *net;
    if (argc != 2 || net_create(&net, 0)) return 1;
    for (int n = 0; n < NET_INPUTS; n++)
        inputs[n] = memset(malloc(net_inputs[n].bytes), 60, net_inputs[n].bytes);
    for (int n = 0; n < NET_OUTPUTS; n++) outputs[n] = malloc(net_output_bytes(net, n));
    if (net_run(net, (const void *const *)inputs, outputs)) return 1;
    for (int n = 0; n < NET_OUTPUTS; n++) fwrite(outputs[n], 1, net_outputs[n].bytes, stdout);
    for (int n = atoi(argv[1]); n > 0; n--) {
        double seconds = -now();
        if (net_run(net, (const void *const *)inputs, outputs)) return 1;
        seconds += now();
        fwrite(&seconds, sizeof seconds, 1, stdout);
    }
    net_destroy(net);
}
"""
_TURNS, _RUNS = 9, 30


def _timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def measure(path, threads, folder):
    module = ef.compile(path, threads=threads)
    header, library = module.export_c(folder, name="net")
    (folder / "main.c").write_text(_PROGRAM)
    build = ["cc", "-O2", "main.c", library, "-lm", "-lpthread", "-o", "main"]
    subprocess.run(build, cwd=folder, check=True)
    model = ef.load(path, "cpu", threads=threads)
    shapes = module.typical
    feeds = [np.empty(shapes[spec.name], spec.dtype) for spec in model.inputs]
    for feed in feeds:
        feed.reshape(-1).view(np.uint8)[:] = 60
    expected = b"".join(y.tobytes() for y in model.run(feeds).values())
    starts, in_c, in_python = [], [], []
    for _ in range(_TURNS):
        first, seconds = _timed(lambda: subprocess.check_output([folder / "main", "0"]))
        if first != expected:
            sys.exit("the library's answer differs from ef.load's")
        starts.append(seconds)
        output = subprocess.check_output([folder / "main", str(_RUNS)])
        in_c += np.frombuffer(output[len(expected) :]).tolist()
        in_python += [_timed(lambda: model.run(feeds))[1] for _ in range(_RUNS)]
    size = (folder / "main").stat().st_size
    weights = int(re.search(r"NET_WEIGHT_BYTES (\d+)", header.read_text("ascii"))[1])
    print(
        f"{threads} thread(s): the program has {size:,} bytes, {size - weights:,} over its weights"
    )
    rows = {"start, first result and exit": starts, "a run in C": in_c, "ef.load's": in_python}
    for name, times in rows.items():
        median, worst = 1e3 * statistics.median(times), 1e3 * max(times)
        print(f"  {name:30}median {median:7.3f} ms, worst {worst:7.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    for threads in arguments.threads:
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments.model, threads, Path(folder))


if __name__ == "__main__":
    main()
