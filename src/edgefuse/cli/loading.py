"""Opens and loads the model that the command line names."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import edgefuse as ef
from edgefuse.api.inspection import devices_of
from edgefuse.api.loading import request_for
from edgefuse.api.source import Origin
from edgefuse.cli import terminal
from edgefuse.cli.data.shapes import Shape
from edgefuse.dtypes import Array
from edgefuse.importers import ModelFile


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


def load(args: Namespace, shapes: Mapping[str, Shape]) -> ef.Model:
    backends = args.backend.split(",")
    return ef.load(
        args.model,
        backends if len(backends) > 1 else args.backend,
        shapes=shapes,
        precision=args.precision,
        fast_math=args.fast_math,
        threads=args.threads,
        fuse=not args.no_fuse,
        tune=args.tune,
        cache=not args.no_cache,
        signature=args.signature,
        outputs=args.tensor,
    )


def shapes_of(feeds: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in feeds.items()}


def placement(model: ef.Model) -> dict[str, str]:
    """The model's main device."""
    device = devices_of(model)[0]
    return {"backend": device.backend, "device": device.name}


def where(placement: Mapping[str, Any]) -> str:
    return f"{placement['backend']} ({placement['device']})"
