"""`edgefuse inspect`"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.compiling import dump_lines, target_named
from edgefuse.api.inspection import devices_of
from edgefuse.api.loading import Recipe
from edgefuse.api.options import checked_options
from edgefuse.cli import arguments, files, loading, page, terminal
from edgefuse.cli.data.shapes import Shape, chosen_shapes, spell
from edgefuse.errors import InputError
from edgefuse.importers import ModelFile, TensorSpec
from edgefuse.quotas import usable_cpus

SUMMARY = "show a model's inputs, outputs, operators, kernels and memory"
EXAMPLES = """
  edgefuse inspect model.tflite
  edgefuse inspect model.onnx --shape 1,3,320,320 --kernels
  edgefuse inspect model.tflite --backend opencl --html model.html
  edgefuse inspect model.tflite --target mali-g610 --dump ir
"""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    group = parser.add_argument_group("results")
    group.add_argument("--kernels", action="store_true", help="list each kernel and its nodes")
    group.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write a page with the fused graph, the arena's map and each kernel's source",
    )
    group.add_argument(
        "--dump",
        choices=("graph", "groups", "ir", "source"),
        help="print one step of the compiler in place of the summary",
    )
    arguments.add_target(arguments.add_compilation(parser), default=None)


def execute(args: Namespace) -> dict[str, Any]:
    if args.target and (args.backend != "auto" or args.tune):
        raise InputError("--target compiles with no device, so it takes no --backend or --tune")
    if args.dump and (args.html or args.kernels or args.tune):
        raise InputError("--dump prints one step alone, so it takes no --html, --kernels or --tune")
    file = loading.open_file(args)
    shapes = chosen_shapes(file, args.shape)
    if args.dump:
        with terminal.progress("Compiling"):
            return {"model": args.model, "dump": args.dump, "lines": _dump(file, shapes, args)}
    if args.html:
        files.refuse_overwriting([args.html], loading.files_of(file, args))
    with terminal.progress("Compiling"):
        model: ef.Model | ef.Module
        if args.target:
            model = loading.compile(args, shapes, cache=not args.no_cache)
            placement = {"backend": model.target.backend, "device": model.target.name}
        else:
            model = loading.load(args, shapes)
            placement = loading.placement(model)
        plan = model.plan
    kernels = [asdict(kernel) for kernel in plan.kernels]
    sources = [kernel.pop("source") for kernel in kernels]
    report = {
        "model": args.model,
        "format": file.format,
        **placement,
        "inputs": list(map(_described, model.inputs)),
        "outputs": list(map(_described, model.outputs)),
        "operators": dict(Counter(file.operators).most_common()),
        "metadata": dict(loading.metadata(file)),
        "kernels": kernels,
        "tensors": list(map(asdict, plan.tensors)),
        **{key: getattr(plan, key) for key in ("arena_bytes", "peak_live_bytes", "copies")},
        "notes": list(plan.notes),
    }
    if args.html:
        files.write(
            args.html, page.render(report, _facts(report), sources).encode(errors="replace")
        )
        report["saved"] = str(args.html)
    return report


def _dump(file: ModelFile, shapes: dict[str, Shape], args: Namespace) -> list[str]:
    if args.target:
        target, cores = target_named(args.target)
        targets = [target]
    else:
        recipe = Recipe(file, loading.backend_of(args), shapes, threads=args.threads, cache=False)
        targets, cores = [device.target for device in devices_of(recipe.open())], usable_cpus()
    if args.dump != "graph" and targets[0].backend == "reference":
        raise InputError("the reference backend runs the graph itself, so that is all it can dump")
    options = checked_options(args.precision, args.fast_math, not args.no_fuse, args.threads, cores)
    return dump_lines(args.dump, file, targets, options, shapes)


def _described(spec: TensorSpec) -> dict[str, Any]:
    parameters = spec.quantization._asdict() if spec.quantization else {}
    return {
        "name": spec.name,
        "dtype": str(spec.dtype),
        "shape": spec.shape,
        "quantization": {key: np.asarray(x).tolist() for key, x in parameters.items()} or None,
    }


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    nbytes: Counter[str] = Counter()
    for tensor in report["tensors"]:
        nbytes[tensor["role"]] += tensor["nbytes"] * (tensor["parent"] is None)
    backends = Counter(kernel["backend"] for kernel in report["kernels"])
    arena, live = (terminal.size(report[key]) for key in ("arena_bytes", "peak_live_bytes"))
    facts = [
        ("device", loading.where(report)),
        ("nodes", f"{sum(report['operators'].values()):,} ({report['format']})"),
        ("kernels", ", ".join(f"{n:,} on {name}" for name, n in backends.items()) or "none"),
    ]
    if report["backend"] == "reference":  # It plans no memory.
        return facts
    facts += [
        ("weights", terminal.size(nbytes["constant"])),
        ("arena", f"{arena}, of which at most {live} is live"),
        ("fused away", terminal.size(nbytes["virtual"])),
    ]
    if nbytes["state"]:
        facts.append(("state", terminal.size(nbytes["state"])))
    if report["copies"]:
        facts.append(("copies", f"{report['copies']} between backends"))
    return facts


def _quantization(found: dict[str, Any] | None) -> str:
    if found is None:
        return ""
    if found["axis"] is not None:
        return f"quantized along axis {found['axis']}"
    return f"scale {found['scale']:.6g}, zero point {found['zero_point']}"


def show(report: dict[str, Any], args: Namespace) -> None:
    if args.dump:
        for line in report["lines"]:
            terminal.line(line)
        return
    terminal.line(report["model"], "bold")
    terminal.table(_facts(report))
    for key in ("inputs", "outputs"):
        terminal.heading(key.title())
        terminal.table(
            (spec["name"], spec["dtype"], spell(spec["shape"]), _quantization(spec["quantization"]))
            for spec in report[key]
        )
    terminal.heading("Operators")
    terminal.table(report["operators"].items(), right=[1])
    if args.kernels:
        terminal.heading("Kernels")
        terminal.table(
            (
                (n, k["backend"], k["name"], ", ".join(map(terminal.short_name, k["nodes"])))
                for n, k in enumerate(report["kernels"])
            ),
            right=[0],
        )
    terminal.heading("Placement")
    for note in report["notes"]:
        terminal.line(note)
    if args.html:
        terminal.line()
        terminal.line(f"Saved {args.html}")
