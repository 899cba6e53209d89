"""`edgefuse compare`"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.cli import arguments, loading, terminal
from edgefuse.cli.data import arrays
from edgefuse.cli.data.samples import Feeder
from edgefuse.cli.data.shapes import spell
from edgefuse.dtypes import Array, dtype_of

SUMMARY = "compare two backends or precisions, and name the first layer that differs"
EXAMPLES = """
  edgefuse compare model.tflite photo.png --backend opencl
  edgefuse compare model.onnx --backend cuda --precision fp16 --against cuda
  edgefuse compare model.tflite --fast-math --layers
  edgefuse compare model.tosa inputs.npz --expect outputs.npz
"""

_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}
_LEAST_MAGNITUDE = 0.01


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_inputs(parser)
    group = parser.add_argument_group("comparing")
    baseline = group.add_mutually_exclusive_group()
    baseline.add_argument(
        "--against",
        default="reference",
        metavar="BACKEND",
        help="the baseline, which runs in fp32 with no fast math (default: reference)",
    )
    baseline.add_argument(
        "--expect", type=Path, metavar="FILE", help="take recorded outputs as the baseline"
    )
    group.add_argument(
        "--layers", action="store_true", help="judge every layer, even if the outputs agree"
    )
    group.add_argument(
        "--tolerance",
        type=arguments.at_least(0.0),
        metavar="X",
        help="for floats, as a share of the tensor's largest magnitude (default: 1e-4, and 2e-2 "
        "in fp16)",
    )
    group.add_argument(
        "--steps",
        type=arguments.at_least(0),
        default=0,
        metavar="N",
        help="by how much integers may differ (default: 0)",
    )
    arguments.add_compilation(parser)


def difference(actual: Array, expected: Array, tolerance: float, steps: int) -> dict[str, Any]:
    """How far apart two tensors are. A NaN or an infinity must meet its like."""
    entry: dict[str, Any] = {"dtype": str(actual.dtype), "shape": list(actual.shape)}
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return {**entry, "agree": False, "expected": f"{expected.dtype} {spell(expected.shape)}"}
    dtype = dtype_of(actual.dtype)
    allowed: float = steps
    if dtype.is_float:
        a, b = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        allowed = tolerance * float(np.abs(b[np.isfinite(b)]).max(initial=_LEAST_MAGNITUDE))
    else:
        a, b = actual.astype(dtype.wide.numpy).ravel(), expected.astype(dtype.wide.numpy).ravel()
        # Modulo 2**64 the difference is exact, where float64 would round large integers.
        errors = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    beyond = int(np.count_nonzero(errors > allowed))
    entry |= {"agree": not beyond, "max_error": errors.max(initial=0).item(), "allowed": allowed}
    entry |= {"beyond": beyond, "size": errors.size}
    if beyond:
        worst = int(errors.argmax())
        index = [int(n) for n in np.unravel_index(worst, actual.shape)]
        entry["worst"] = {"index": index, "actual": a[worst].item(), "expected": b[worst].item()}
    return entry


def execute(args: Namespace) -> dict[str, Any]:
    file = loading.open_file(args)
    feeder = Feeder(file, args)
    feeds = feeder.only_feeds()
    tolerance = _TOLERANCES[args.precision] if args.tolerance is None else args.tolerance
    plain = {"backend": args.against, "precision": "fp32", "fast_math": False, "tune": False}
    baseline = Namespace(**{**vars(args), **plain, "no_fuse": False})

    def outputs_of(options: Namespace, **changes: Any) -> tuple[dict[str, Array], str]:
        options = Namespace(**{**vars(options), **changes})
        with (
            terminal.progress(f"Running on {options.backend}"),
            feeder.suggesting_shapes(),
            loading.load_for(options, feeds) as model,
        ):
            mode = options.precision + ", fast math" * options.fast_math
            return model.run(feeds), f"{loading.where(loading.placement(model))} in {mode}"

    def judged(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> list[dict[str, Any]]:
        return [
            {"name": name, **difference(actual[name], y, tolerance, args.steps)}
            for name, y in expected.items()
        ]

    if args.expect:
        recorded = arrays.read_arrays(args.expect)
        expected = arrays.pick(recorded, file.outputs, "out_", args.expect)
        against = str(args.expect)
        for name in (spec.name for spec in file.outputs if spec.name not in expected):
            terminal.note(f'{args.expect} has nothing for "{name}", which is not compared.')
    else:
        expected, against = outputs_of(baseline)
    actual, subject = outputs_of(args)
    outputs, layers, first = judged(actual, expected), [], None
    agree = all(entry["agree"] for entry in outputs)
    if (args.layers or not agree) and not args.expect and (names := file.layers()):
        truth = outputs_of(baseline, tensor=names)[0]

        def judged_layers(names: list[str]) -> list[dict[str, Any]]:
            return judged(outputs_of(args, tensor=names)[0], {name: truth[name] for name in names})

        layers = judged_layers(names)
        position = next((n for n, entry in enumerate(layers) if not entry["agree"]), len(layers))
        if not agree and (position == len(layers) or args.precision == "fp16"):
            position = _bisect(layers, position, lambda name: judged_layers([name])[0])
        first = layers[position] if position < len(layers) else None
    return {
        "model": args.model,
        "subject": subject,
        "baseline": against,
        "agree": agree and not first,
        "outputs": outputs,
        "layers": layers,
        "first_difference": first and first["name"],
        "status": int(not agree or bool(first)),
    }


def _bisect(
    layers: list[dict[str, Any]], end: int, judged_alone: Callable[[str], dict[str, Any]]
) -> int:
    """The place, up to `end`, where layers start to differ when each is the only output.

    Returning a layer keeps it from being fused away or stored in half precision, which can hide
    a difference. With one output, all that comes before it is compiled as it really is.
    """
    start = 0
    while start < end:
        middle = (start + end) // 2
        layers[middle] = judged_alone(layers[middle]["name"])
        start, end = (middle + 1, end) if layers[middle]["agree"] else (start, middle)
    return end


def _show_table(kind: str, entries: list[dict[str, Any]]) -> None:
    def row(entry: dict[str, Any]) -> list[str]:
        tensor = [f"{entry['dtype']} {spell(entry['shape'])}", terminal.short_name(entry["name"])]
        if "expected" in entry:
            return ["DIFFERS", "", "", f"expected {entry['expected']}", *tensor]
        errors = [f"{entry[key]:.3g}" for key in ("max_error", "allowed")]
        beyond = f"{entry['beyond']:,} of {entry['size']:,}"
        return ["ok" if entry["agree"] else "DIFFERS", *errors, beyond, *tensor]

    terminal.line()
    header = ("", "max error", "allowed", "beyond", "type", kind)
    terminal.table(map(row, entries), header, right=(1, 2, 3))


def show(report: dict[str, Any], args: Namespace) -> None:
    terminal.line(f"{report['subject']}, against {report['baseline']}")
    _show_table("output", report["outputs"])
    layers = report["layers"]
    if report["first_difference"] is None:
        terminal.line()
        if report["agree"]:
            and_layers = f" and all {terminal.counted(len(layers), 'layer')}" if layers else ""
            terminal.line(f"The outputs{and_layers} agree.", "green")
        elif layers:
            terminal.line("The outputs differ, but no layer does alone. Try --no-fuse.", "red")
        else:
            terminal.line("The outputs differ.", "red")
        return
    position = [entry["name"] for entry in layers].index(report["first_difference"])
    first = layers[position]
    _show_table("layer", layers[max(0, position - 2) : position + 3])
    terminal.line()
    terminal.line(
        f'The first layer that differs is "{first["name"]}", number {position + 1} of '
        f"{len(layers)}.",
        "red",
    )
    if worst := first.get("worst"):
        terminal.line(
            f"At {spell(worst['index'])} it is {worst['actual']:.9g}, and the baseline is "
            f"{worst['expected']:.9g}."
        )
