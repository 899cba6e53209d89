"""The importer of TOSA 1.0 files. Importing a module of operators adds them to `OPERATORS`."""

from __future__ import annotations

from edgefuse.importers.model_file import ModelFile, Request
from edgefuse.importers.tosa import (  # noqa: F401
    control,
    conversion,
    convolution,
    elementwise,
    fourier,
    movement,
    pooling,
    reduction,
)
from edgefuse.importers.tosa.model import TosaFile
from edgefuse.importers.tosa.parsing import parse
from edgefuse.importers.tosa.registry import OPERATORS

__all__ = ["OPERATORS", "open_model"]


def open_model(data: memoryview, request: Request) -> ModelFile:
    return TosaFile(parse(data, request.name), request)
