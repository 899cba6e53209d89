"""`edgefuse bench`"""

from __future__ import annotations

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import KernelProfile, devices_of, profile
from edgefuse.cli import arguments, files, loading, terminal
from edgefuse.cli.data.samples import Feeder
from edgefuse.cli.trace import trace_events
from edgefuse.dtypes import Array
from edgefuse.quotas import usable_cpus

SUMMARY = "time a model, and with --profile each of its kernels"
EXAMPLES = """
  edgefuse bench model.tflite --threads 1
  edgefuse bench model.onnx --shape 32,3,224,224 --backend cuda --precision fp16
  edgefuse bench model.tflite --profile
  edgefuse bench model.tflite --backend opencl --tune
"""

_Result = TypeVar("_Result")
_LEAST_RUNS, _PROFILED_RUNS = 3, 21
_TRACE = Path("edgefuse-trace.json")
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_inputs(parser)
    group = parser.add_argument_group("timing")
    length = group.add_mutually_exclusive_group()
    length.add_argument(
        "--seconds", type=arguments.at_least(0.0), default=2.0, metavar="S", help="default: 2"
    )
    length.add_argument("--runs", type=arguments.at_least(1), metavar="N", help="time N runs")
    group.add_argument(
        "--warmup", type=arguments.at_least(0), default=3, metavar="N", help="untimed runs first"
    )
    group.add_argument(
        "--profile",
        action="store_true",
        help="time each kernel against the device's measured peak, and write a trace",
    )
    group.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help=f"where --profile writes its trace for Perfetto (default: {_TRACE})",
    )
    arguments.add_compilation(parser)


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    start = time.perf_counter()
    result = work()
    return result, 1e3 * (time.perf_counter() - start)


def execute(args: Namespace) -> dict[str, Any]:
    file = loading.open_file(args)
    feeder = Feeder(file, args)
    feeds = feeder.only_feeds()
    trace = args.trace or (_TRACE if args.profile else None)
    if trace:
        files.refuse_overwriting([trace], [*loading.files_of(file, args), *feeder.paths])
    with terminal.progress("Compiling") as update:
        with feeder.suggesting_shapes():
            model, load_ms = _timed(lambda: loading.load_for(args, feeds))
            _, first_ms = _timed(lambda: model.run(feeds))
        for _ in range(args.warmup):
            model.run(feeds)
        times = _run_times(lambda: model.run(feeds), args, update)
        report = {
            "model": args.model,
            **loading.placement(model),
            "precision": args.precision,
            "threads": args.threads or usable_cpus(),
            "shapes": loading.shapes_of(feeds),
            "load_ms": load_ms,
            "first_run_ms": first_ms,
            "runs": len(times),
            "ms": {key: float(np.percentile(times, q)) for key, q in _PERCENTILES.items()},
        }
        report["ms"]["mean"] = float(np.mean(times))
        if trace:
            update("Profiling", 0, None)
            report |= _profile(model, feeds, min(len(times), _PROFILED_RUNS), report["threads"])
            report["trace"] = str(trace)
            files.write(trace, trace_events(args.model, report["kernels"]))
    return report


def _run_times(run: Callable[[], object], args: Namespace, update: terminal.Update) -> list[float]:
    times: list[float] = []
    start, reported = time.perf_counter(), -math.inf
    while True:
        times.append(_timed(run)[1])
        elapsed = time.perf_counter() - start
        done, total = (len(times), args.runs) if args.runs else (elapsed, args.seconds)
        if done >= total and (args.runs or len(times) >= _LEAST_RUNS):
            return times
        if elapsed > reported + 0.25:
            update("Timing", done, total)
            reported = elapsed


def _profile(model: ef.Model, feeds: dict[str, Array], runs: int, threads: int) -> dict[str, Any]:
    from edgefuse.cli.peak import measure_peak

    drivers = [device._driver for device in devices_of(model) if device.backend != "reference"]
    if not drivers:
        raise ef.InputError("the reference backend has no kernels to profile")
    profiles = [profile(model, feeds) for _ in range(runs)]
    used: dict[str, set[str]] = {}
    for entry in profiles[0]:
        used.setdefault(entry.kernel.backend, set()).add(entry.arithmetic)
    peaks = {
        driver.backend: measure_peak(driver, threads, used[driver.backend])
        for driver in reversed(drivers)
        if driver.backend in used
    }
    kernels = [
        _kernel(entries[0], float(np.median([entry.seconds for entry in entries])), peaks)
        for entries in zip(*profiles, strict=True)
    ]
    return {"peaks": peaks, "kernels": kernels}


def _kernel(
    entry: KernelProfile, seconds: float, peaks: dict[str, dict[str, float]]
) -> dict[str, Any]:
    from edgefuse.cli.peak import PEAKS

    kernel, peak = entry.kernel, peaks.get(entry.kernel.backend)
    rates = dict.fromkeys(("gflops", "gbytes_per_second", "compute_share", "memory_share"))
    if peak and seconds:
        gflops, gbytes = 1e-9 * entry.flops / seconds, 1e-9 * entry.traffic / seconds
        compute = gflops / peak[PEAKS[entry.arithmetic].key]
        shares = gflops, gbytes, compute, gbytes / peak["gbytes_per_second"]
        rates = dict(zip(rates, shares, strict=True))
    return {
        "name": kernel.name,
        "backend": kernel.backend,
        "nodes": list(kernel.nodes),
        "ms": 1e3 * seconds,
        "flops": entry.flops,
        "bytes": entry.traffic,
        "arithmetic": entry.arithmetic,
        "integer": entry.arithmetic in ("integer", "mma.s8"),
        **rates,
    }


def _ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 1000 else f"{value:.4g} ms"


def show(report: dict[str, Any], args: Namespace) -> None:
    if "kernels" in report:
        _show_profile(report)
    threads = f", {terminal.counted(report['threads'], 'thread')}" * (report["backend"] == "cpu")
    terminal.line(f"{report['model']} on {loading.where(report)}, {report['precision']}{threads}")
    terminal.line(
        f"Loading took {_ms(report['load_ms'])}, and the first run {_ms(report['first_run_ms'])}."
    )
    terminal.line()
    row = [f"{report['runs']:,}", *map(_ms, report["ms"].values())]
    terminal.table([row], ["runs", *report["ms"]], right=range(len(row)))


def _show_profile(report: dict[str, Any]) -> None:
    from edgefuse.cli.peak import PEAKS

    total = sum(kernel["ms"] for kernel in report["kernels"])

    def row(n: int, kernel: dict[str, Any]) -> list[object]:
        rates = [
            format(kernel[key], style) if kernel[key] else ""
            for key, style in (
                ("gflops", ".1f"),
                ("compute_share", ".0%"),
                ("gbytes_per_second", ".1f"),
                ("memory_share", ".0%"),
            )
        ]
        if (kernel["memory_share"] or 0) > 1:
            rates[-1] = "cached"
        times = f"{kernel['ms']:.4f}", f"{kernel['ms'] / (total or 1):.1%}"
        return [n, *times, *rates, kernel["name"], terminal.abridged(kernel["nodes"], 40)]

    header = ("#", "ms", "time", "GFLOP/s", "of peak", "GB/s", "of peak", "kernel", "nodes")
    terminal.table((row(*pair) for pair in enumerate(report["kernels"])), header, right=range(7))
    terminal.line()
    for backend, peak in report["peaks"].items():
        rates = [f"{peak[key]:,.0f} {unit}" for key, unit in PEAKS.values() if key in peak]
        memory = f"{peak['gbytes_per_second']:,.0f} GB/s from memory"
        terminal.line(f"Measured peak of {backend}: {', '.join(rates)}, {memory}.")
    terminal.line(f"The kernels take {_ms(total)}. Open {report['trace']} in ui.perfetto.dev.")
    terminal.line()
