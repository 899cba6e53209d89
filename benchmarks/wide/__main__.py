"""Times many architectures and single operators on `cpu`, and sorts them by our share of the time.

    python -m benchmarks.wide [operators] [architectures] [--only Pool yolo] [--threads 1 2]

The share is of the fastest peer: ONNX Runtime, or OpenVINO if it is installed. Exporting the
architectures needs torch, torchvision, timm, transformers, ultralytics and diffusers, which may be
in the environment of another `--python`. Quantizing to int4 needs onnx-ir. The exit status is 1 for
a failure or a wrong answer. `--avx2` needs a C compiler, Linux, and `cpuid_fault` in /proc/cpuinfo.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import edgefuse as ef
from benchmarks import peers
from benchmarks.cpu import take_turns, typical
from benchmarks.shapes.bench import heading, row
from benchmarks.wide.files import FOLDER, Files
from benchmarks.wide.names import ARCHITECTURES, QUANTIZED
from benchmarks.wide.operators import CASES

_TOLERANCE = 1e-4
_LEAST_MILLISECONDS = 0.1
"""A case that takes the peer less is listed, and left out of the mean."""


def _allowed(name, expected, files):
    """One rounding that differs moves all that follows it. So a quantized model's answer may be as
    far from the peer's as quantizing has moved that from the float model's."""
    if name not in QUANTIZED:
        return _TOLERANCE
    return peers.error(expected, peers.onnxruntime(*files[QUANTIZED[name][0]], 1)())


def _share(ours, theirs):
    """The median over the rounds. A machine's speed drifts less within a round than between two."""
    return statistics.median(typical([a]) / typical([b]) for a, b in zip(ours, theirs, strict=True))


def _measure(name, source, feeds, threads, rounds, files):
    """Our share and time, the fastest peer's time and name, our error, and the error allowed."""
    runs = {"edgefuse": peers.edgefuse(source, feeds, threads)}
    runs["ONNX Runtime"] = peers.onnxruntime(source, feeds, threads)
    # On several threads, its ScatterND loses some of the updates that share an index.
    expected = (runs["ONNX Runtime"] if threads == 1 else peers.onnxruntime(source, feeds, 1))()
    error, allowed = peers.error(runs["edgefuse"](), expected), _allowed(name, expected, files)
    if find_spec("openvino"):
        try:
            runs["OpenVINO"] = peers.openvino(source, feeds, threads)
        except RuntimeError:
            print(f"{name}: OpenVINO cannot run it", file=sys.stderr)
        else:
            are_floats = all(y.dtype.kind == "f" for y in expected)
            if are_floats and 1 < peers.error(runs["OpenVINO"](), expected) < float("inf"):
                print(f"{name}: OpenVINO computes something else", file=sys.stderr)
                del runs["OpenVINO"]
    turns = take_turns(runs, rounds)
    ours = turns.pop("edgefuse")
    share, peer = max((_share(ours, theirs), peer) for peer, theirs in turns.items())
    return share, typical(ours), typical(turns[peer]), peer, error, allowed


def _table(title, cases, threads, arguments, files):
    """Prints it, and returns the names of the cases that failed."""
    rows, failures = [], []
    for name, make in cases.items():
        try:
            share, *times, error, allowed = _measure(
                name, *make(), threads, arguments.rounds, files
            )
        except (ef.Error, subprocess.CalledProcessError) as failure:
            failures.append(f"{name}: {failure}")
            continue
        rows.append((share, name, *times, error))
        if not error <= allowed:
            failures.append(f"{name}: the answer is {error:.1e} from ONNX Runtime's")
    heading(f"{title}, {threads} thread(s), ms", "Case", "edgefuse", "Peer", "", "Share", "Error")
    for share, name, ours, theirs, peer, error in sorted(rows, reverse=True):
        row(name, f"{ours:.3f}", f"{theirs:.3f}", peer, f"{share:.2f}", f"{error:.0e}")
    if shares := [share for share, _, _, theirs, *_ in rows if theirs > _LEAST_MILLISECONDS]:
        mean, losses = statistics.geometric_mean(shares), sum(share > 1 for share in shares)
        worst = f"worst {max(shares):.2f}, {losses} over 1"
        print(f"\n{len(shares)} cases: geometric mean {mean:.2f}, {worst}")
    return failures


def _with_only_avx2(words):
    """Runs this command again, in a process where every runtime sees an older processor."""
    source = Path(__file__).parents[1] / "only_avx2.c"
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/only_avx2.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        command = [sys.executable, "-m", "benchmarks.wide", *words]
        return subprocess.call(command, env={**os.environ, "LD_PRELOAD": library})


def main():
    # An abbreviated --avx2 would be passed on, and start one process after another.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("sets", nargs="*", help="operators, architectures, or by default both")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--python", default=sys.executable, help="for exporting")
    parser.add_argument("--models", type=Path, default=FOLDER, help="where the exports are kept")
    parser.add_argument("--avx2", action="store_true", help="hide all newer instructions")
    arguments = parser.parse_args()
    if arguments.avx2:
        return _with_only_avx2([word for word in sys.argv[1:] if word != "--avx2"])
    files, failures = Files(arguments.models, arguments.python), []
    architectures = {
        name: partial(files.__getitem__, name) for name in (*ARCHITECTURES, *QUANTIZED)
    }
    sets = {"operators": CASES, "architectures": architectures}
    if unknown := set(arguments.sets) - sets.keys():
        parser.error(f"there is no set {min(unknown)}")
    print(f"Vectors of {ef.device('cpu').target.vector_bytes} bytes")
    for title in arguments.sets or sets:
        cases = {k: v for k, v in sets[title].items() if any(x in k for x in arguments.only)}
        for threads in arguments.threads if cases else ():
            failures += _table(title.capitalize(), cases, threads, arguments, files)
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
