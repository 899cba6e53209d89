"""Runs real applications on the runtime that they ask for and under `edgefuse exec`, compares
their results, and prints both times.

    python -m benchmarks.applications [NAME ...] [--backend cuda]

It installs them with pip, in two environments: one is for those that need PyTorch, and takes 6 GB.
EDGEFUSE_MODELS names the folder with the test models, photos and sound.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from benchmarks.applications import stand_in_models
from benchmarks.applications.runs import ROOT, Failure, difference, run

PEERS = ("onnxruntime==1.32.0", "ai-edge-litert==2.4.1")
OPTIMUM = ("optimum-onnx==0.1.0", "transformers==4.57.6")


@dataclass(frozen=True)
class Application:
    requires: tuple[str, ...] = ()
    environment: str = "plain"
    seeded: tuple[str, ...] = ()
    """The models from `stand_in_models` that it needs."""
    oracle: str | None = None
    """The job that gives the right answer, if the peer's own timed run does not."""
    steps: int = 0
    """By how much an integer may differ, if the application rounds floats to make it."""


APPLICATIONS = {
    "ultralytics": Application(("ultralytics==8.4.190", "nudenet==3.4.2"), "torch"),
    "nudenet": Application(("nudenet==3.4.2",), steps=1),
    "fastembed": Application(("fastembed==0.10.0",)),
    "insightface": Application(("insightface==2.1",), seeded=("scrfd", "mobile_face_net")),
    "optimum": Application(OPTIMUM, "torch"),
    "sentence_transformers": Application(("sentence-transformers==5.7.0", *OPTIMUM), "torch"),
    "silero": Application(("silero-vad==6.3",), "torch"),
    "silero_script": Application(),
    "rapidocr": Application(("rapidocr==3.10.0",)),
    "piper": Application(("piper-tts==1.8.0",)),
    "rembg": Application(("rembg==2.0.86",), seeded=("u2netp",), steps=1),
    "frigate_onnx": Application(),
    "frigate_tflite": Application(oracle="frigate_tflite_reference"),
    "immich": Application(seeded=("mobile_face_net",)),
    "magika": Application(("magika==1.0.3",)),
    "openwakeword": Application(("openwakeword==0.4.0",)),
    "faster_whisper": Application(("faster-whisper==1.2.1",)),
}


def install(folder, requirements):
    """The Python of an environment that has edgefuse, the peers and these packages."""
    python, done = folder / "bin" / "python", folder / "installed.txt"
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    present = set(done.read_text().split()) if done.exists() else set()
    if not present >= (wanted := {*requirements, *PEERS}):
        print(f"Installing in {folder}", flush=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT, *wanted], check=True)
        done.write_text("\n".join(present | wanted))
    return python


def compare(name, python, args):
    """A row of the table."""
    application, folder = APPLICATIONS[name], args.folder
    for model in application.seeded:
        stand_in_models.write(model, folder / "models")
    # This also downloads what the application needs, so that no start is timed with that.
    expected = run(python, application.oracle or name, folder, 0)["results"]
    first = run(python, name, folder, 0, args.backend)
    error = difference(first["results"], expected, application.steps)
    if not args.seconds:
        return [name, f"{error:.0e}", f"{first['processor']:.1f}"]
    theirs, ours = (run(python, name, folder, args.seconds, x) for x in (None, args.backend))
    error = max(error, difference(ours["results"], expected, application.steps))
    starts = [f"{x['start']:.1f}" for x in (theirs, ours)]
    jobs = [f"{x['job'] * 1e3:.1f}" for x in (theirs, ours)]
    ratio = f"{ours['job'] / theirs['job']:.2f}"
    return [name, f"{error:.0e}", f"{first['processor']:.1f}", *starts, *jobs, ratio]


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(APPLICATIONS))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument(
        "--folder",
        type=lambda text: Path(text).absolute(),
        help="keeps environments, models and caches for the next time",
    )
    parser.add_argument("--seconds", type=float, default=2, help="to time a job for; 0 only checks")
    parser.add_argument("--here", action="store_true", help="use this Python, and install nothing")
    args = parser.parse_args(words)
    if unknown := set(args.names) - set(APPLICATIONS):
        parser.error(f"no application {', '.join(sorted(unknown))}")
    if "EDGEFUSE_MODELS" not in os.environ:
        parser.error("set EDGEFUSE_MODELS to the folder with the test models")
    with tempfile.TemporaryDirectory() as temporary:
        args.folder = args.folder or Path(temporary)
        args.folder.mkdir(parents=True, exist_ok=True)
        return report(args.names or list(APPLICATIONS), args)


def report(names, args):
    """Prints the table, and gives the exit status."""
    wanted, status = {}, 0
    for name in names:
        wanted.setdefault(APPLICATIONS[name].environment, []).extend(APPLICATIONS[name].requires)
    pythons = {
        kind: sys.executable if args.here else install(args.folder / kind, requirements)
        for kind, requirements in wanted.items()
    }
    timed = ["Start, peer, s", "Start, s", "Job, peer, ms", "Job, ms", "Ratio"]
    columns = ["Application", "Error", "First start, CPU s", *timed * bool(args.seconds)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in names:
        try:
            row = compare(name, pythons[APPLICATIONS[name].environment], args)
        except Failure as failure:
            row, status = [name, f"FAILED: {failure}"], 1
        print("|", " | ".join(row), "|", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
