"""ONNX Runtime's exceptions. Each is also the error of edgefuse that has the same cause."""

from __future__ import annotations

from edgefuse.compat._errors import ArgumentError
from edgefuse.errors import DeviceError, Error, InputError, ModelError

__all__ = [
    "DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph",
    "InvalidProtobuf", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel",
    "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException",
]  # fmt: skip


class InvalidArgument(ArgumentError):
    pass


class Fail(ModelError, RuntimeError):
    pass


class EPFail(DeviceError):
    pass


class NoSuchFile(ModelError):
    pass


class InvalidProtobuf(ModelError):
    pass


class ModelLoadCanceled(Error):
    pass


def _never_raised(names: str) -> list[type[Error]]:
    """Applications name these in `except` clauses."""
    return [type(name, (Error,), {}) for name in names.split()]


DeviceReset, EngineError, InvalidGraph = _never_raised("DeviceReset EngineError InvalidGraph")
ModelLoaded, ModelRequiresCompilation = _never_raised("ModelLoaded ModelRequiresCompilation")
NoModel, NotFound, NotImplemented = _never_raised("NoModel NotFound NotImplemented")
(RuntimeException,) = _never_raised("RuntimeException")


def translated(error: Error) -> Error:
    if type(error).__module__ != __name__:
        for ours, theirs in (
            (InputError, InvalidArgument),
            (ModelError, Fail),
            (DeviceError, EPFail),
        ):
            if isinstance(error, ours):
                return theirs(str(error))
    return error
