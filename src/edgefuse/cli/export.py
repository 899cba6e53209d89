"""`edgefuse export`"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from edgefuse.cli import arguments, files, loading, terminal
from edgefuse.cli.data.shapes import chosen_shapes
from edgefuse.errors import InputError

SUMMARY = "write a model as TOSA 1.0, or name the nodes that TOSA cannot express"
EXAMPLES = """
  edgefuse export model.tflite model.tosa
  edgefuse export model.onnx model.tosa --shape input=1,3,224,224
"""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("destination", type=Path, metavar="OUT.tosa", help="the file to write")


def execute(args: Namespace) -> dict[str, Any]:
    from edgefuse.exporters.tosa import export

    if args.destination.suffix != ".tosa":
        raise InputError(f"export writes TOSA only, so {args.destination} should end in .tosa")
    file = loading.open_file(args)
    files.refuse_overwriting([args.destination], loading.files_of(file, args))
    with terminal.progress("Exporting"):
        data = export(file, chosen_shapes(file, args.shape))
    files.write(args.destination, data)
    return {"model": args.model, "saved": str(args.destination), "bytes": len(data)}


def show(report: dict[str, Any], args: Namespace) -> None:
    terminal.line(f"Saved {report['saved']} ({terminal.size(report['bytes'])})")
