"""The ONNX importer."""

from edgefuse.importers.model_file import ModelFile, Request


def open_model(data: memoryview, request: Request) -> ModelFile:
    # Not at the top: reading a file's outline must not import every operator.
    from edgefuse.importers.onnx import model

    return model.open_model(data, request)
