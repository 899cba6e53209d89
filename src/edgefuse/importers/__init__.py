"""Importers know their format and nothing else; nothing after them knows a format."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module

from edgefuse.importers.feedback import Feedback, pairs_of
from edgefuse.importers.formats import importer_for
from edgefuse.importers.model_file import ModelFile, Quantization, Request, TensorSpec, no_such

__all__ = ["ModelFile", "Quantization", "Request", "TensorSpec", "no_such", "open_model"]


def open_model(data: memoryview, request: Request) -> ModelFile:
    """Parses a model, whose format its content decides. `data` must stay unchanged."""
    if request.state:
        shown, plain = request.outputs or (), replace(request, state=(), outputs=None)
        file = open_model(data, plain)
        pairs = pairs_of(file, request.state)
        if shown:
            names = tuple(dict.fromkeys((*shown, *pairs.values())))
            file = open_model(data, replace(plain, outputs=names))
        return Feedback(file, pairs, request)
    package = importer_for(data, request.name)
    if request.custom_ops:
        from edgefuse.graph.trace import call_supplied

        supplied = {name: partial(call_supplied, f) for name, f in request.custom_ops.items()}
        request = replace(request, custom_ops=supplied)
    model: ModelFile = import_module(f"edgefuse.importers.{package}").open_model(data, request)
    return model
