"""`edgefuse compile`"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import edgefuse as ef
from edgefuse.cache import open_store
from edgefuse.cli import arguments, loading, terminal
from edgefuse.cli.data.shapes import chosen_shapes
from edgefuse.compiler.c_library.names import check_name

SUMMARY = "compile a model into the cache or a C library, for this machine or for a board"
EXAMPLES = """
  edgefuse compile model.tflite
  edgefuse compile model.onnx --target cortex-a76 --cache board-cache
  edgefuse compile model.tflite --target cortex-a76 --c build --name net
"""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    group = parser.add_argument_group("compiling")
    arguments.add_target(group, default="host")
    arguments.add_code_options(group)
    group.add_argument(
        "--cache", type=Path, metavar="DIR", help="the folder to fill; by default, ef.load's own"
    )
    group.add_argument(
        "--c", type=Path, metavar="DIR", help="write a C library here, and fill no cache unasked"
    )
    group.add_argument("--name", help='of the C library and its functions; by default "model"')


def execute(args: Namespace) -> dict[str, Any]:
    if args.name is not None and args.c is None:
        raise ef.InputError("--name is the name of a C library, so it needs --c DIR")
    name = "model" if args.name is None else args.name
    check_name(name)
    store = open_store(args.cache or args.c is None)
    shapes = chosen_shapes(loading.open_file(args), args.shape) if args.shape else {}
    with terminal.progress("Compiling"):
        module = loading.compile(args, shapes, cache=store.folder if store else False)
        for note in module.notes:  # The cache was asked for, and could not be filled.
            raise ef.InputError(note)
        files = module.export_c(args.c, name=name) if args.c is not None else ()
    plan = module.plan
    return {
        "model": args.model,
        "target": args.target,
        "cache": os.fspath(store.folder) if store else None,
        "files": list(map(os.fspath, files)),
        "kernels": len(plan.kernels),
        "arena_bytes": plan.arena_bytes,
        "notes": list(plan.notes),
    }


def show(report: dict[str, Any], args: Namespace) -> None:
    kernels = terminal.counted(report["kernels"], "kernel")
    places = " and ".join(filter(None, [*report["files"], report["cache"]]))
    terminal.line(f"Compiled {kernels} for {report['target']} into {places}")
    for note in report["notes"]:
        terminal.line(note)
