"""The importer of TFLite files, and of Circle files, which extend them."""

from __future__ import annotations

from edgefuse.importers.model_file import ModelFile, Request
from edgefuse.importers.tflite.model import TFLiteFile
from edgefuse.importers.tflite.parsing import parse

__all__ = ["open_model"]


def open_model(data: memoryview, request: Request) -> ModelFile:
    return TFLiteFile(parse(data, request.name), request)
