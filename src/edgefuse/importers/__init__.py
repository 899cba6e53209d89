"""Importers know their format and nothing else; nothing after them knows a format."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module

from edgefuse.importers.formats import importer_for
from edgefuse.importers.model_file import ModelFile, Quantization, Request, TensorSpec

__all__ = ["ModelFile", "Quantization", "Request", "TensorSpec", "open_model"]


def open_model(data: memoryview, request: Request) -> ModelFile:
    """Parses a model, whose format its content decides. `data` must stay unchanged."""
    package = importer_for(data, request.name)
    if request.custom_ops:
        from edgefuse.graph.trace import call_supplied

        supplied = {name: partial(call_supplied, f) for name, f in request.custom_ops.items()}
        request = replace(request, custom_ops=supplied)
    model: ModelFile = import_module(f"edgefuse.importers.{package}").open_model(data, request)
    return model
