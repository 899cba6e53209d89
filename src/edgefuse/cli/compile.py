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

SUMMARY = "compile a model into the cache, for this machine or for a board"
EXAMPLES = """
  edgefuse compile model.tflite
  edgefuse compile model.onnx --target cortex-a76 --cache board-cache
"""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    group = parser.add_argument_group("compiling")
    arguments.add_target(group, default="host")
    arguments.add_code_options(group)
    group.add_argument(
        "--cache", type=Path, metavar="DIR", help="the folder to fill; by default, ef.load's own"
    )


def execute(args: Namespace) -> dict[str, Any]:
    store = open_store(args.cache or True)
    assert store is not None
    shapes = chosen_shapes(loading.open_file(args), args.shape) if args.shape else {}
    with terminal.progress("Compiling"):
        module = loading.compile(args, shapes, cache=store.folder)
    for note in module.notes:  # Filling the cache is all that this command is for.
        raise ef.InputError(note)
    plan = module.plan
    return {
        "model": args.model,
        "target": args.target,
        "cache": os.fspath(store.folder),
        "kernels": len(plan.kernels),
        "arena_bytes": plan.arena_bytes,
        "notes": list(plan.notes),
    }


def show(report: dict[str, Any], args: Namespace) -> None:
    kernels = terminal.counted(report["kernels"], "kernel")
    terminal.line(f"Compiled {kernels} for {report['target']} into {report['cache']}")
    for note in report["notes"]:
        terminal.line(note)
