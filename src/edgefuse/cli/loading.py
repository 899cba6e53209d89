"""Opens and loads the model that the command line names."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import edgefuse as ef
from edgefuse.api.inspection import devices_of
from edgefuse.cli import terminal
from edgefuse.cli.data.shapes import Shape
from edgefuse.dtypes import Array
from edgefuse.importers import ModelFile
from edgefuse.sketch.request import request_for
from edgefuse.source.origin import Origin


def open_file(args: Namespace) -> ModelFile:
    """The file, checked but not compiled: its inputs decide how the user's data is read."""
    return Origin(args.model, request_for(args.signature, args.tensor, None)).open()


def files_of(file: ModelFile, args: Namespace) -> list[str | Path]:
    """Those that the model is read from."""
    return [args.model, *file.external_files]


def metadata(file: ModelFile) -> Mapping[str, Any]:
    """A model with damaged metadata still runs."""
    try:
        return file.metadata
    except ef.ModelError as error:
        terminal.note(f"The model's metadata is left out: {error}")
        return {}


def _code_options(args: Namespace) -> dict[str, Any]:
    return {
        "precision": args.precision,
        "fast_math": args.fast_math,
        "threads": args.threads,
        "fuse": not args.no_fuse,
        "signature": args.signature,
        "outputs": args.tensor,
    }


def backend_of(args: Namespace) -> str | list[str]:
    backends: list[str] = args.backend.split(",")
    return backends if len(backends) > 1 else backends[0]


def load(args: Namespace, shapes: Mapping[str, Shape], **options: Any) -> ef.Model:
    options |= {"tune": args.tune, "cache": not args.no_cache, **_code_options(args)}
    return ef.load(args.model, backend_of(args), shapes=shapes, **options)


def load_for(args: Namespace, feeds: Mapping[str, Array]) -> ef.Model:
    """As a program would load it: the feeds' shapes are built in only with `--shape`."""
    return load(args, shapes_of(feeds) if args.shape else {})


def compile(args: Namespace, shapes: Mapping[str, Shape], cache: bool | Path) -> ef.Module:
    return ef.compile(args.model, args.target, shapes=shapes, cache=cache, **_code_options(args))


def shapes_of(feeds: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in feeds.items()}


def placement(model: ef.Model) -> dict[str, str]:
    """The model's main device."""
    device = devices_of(model)[0]
    return {"backend": device.backend, "device": device.name}


def where(placement: Mapping[str, Any]) -> str:
    return f"{placement['backend']} ({placement['device']})"
