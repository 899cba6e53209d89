"""Start-up time and memory, each in a new process, beside ONNX Runtime.

python -m benchmarks.footprint
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import networks

_MEASURE = """
import json, sys, time
import numpy as np
began = time.perf_counter()
import {package}
imported = time.perf_counter()
{load}
loaded = time.perf_counter()
for _ in range(3):
    run([np.zeros((1, 3, 224, 224), np.float32)])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([imported - began, loaded - imported, int(peak.split()[1]) / 1024, arena]))
"""
_EDGEFUSE = """
model = edgefuse.load(sys.argv[1], "cpu", cache={cache})
run, arena = model.run, model.plan.arena_bytes / 1e6
"""
_ONNXRUNTIME = """
session = onnxruntime.InferenceSession(sys.argv[1])
run, arena = lambda x: session.run(None, {session.get_inputs()[0].name: x[0]}), 0
"""


def measure(package, load, path, rounds=3):
    command = [sys.executable, "-c", _MEASURE.format(package=package, load=load), path]
    results = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| Model | Runtime | Import, s | Load, s | Peak memory, MiB | Arena, MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for build in (networks.mobilenet_v2, networks.resnet50):
            path = Path(folder) / f"{build.__name__}.onnx"
            path.write_bytes(build())
            cached = _EDGEFUSE.format(cache=repr(f"{folder}/cache"))
            measure("edgefuse", cached, path, rounds=1)
            for name, package, load in (
                ("edgefuse, cold", "edgefuse", _EDGEFUSE.format(cache=False)),
                ("edgefuse, cached", "edgefuse", cached),
                ("ONNX Runtime", "onnxruntime", _ONNXRUNTIME),
            ):
                imported, loaded, peak, arena = measure(package, load, path)
                cells = [
                    f"{imported:.3f}",
                    f"{loaded:.2f}",
                    f"{peak:.0f}",
                    f"{arena:.2f}" if arena else "",
                ]
                print(f"| {build.__name__} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
