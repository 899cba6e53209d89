"""Tells a model's format by its first bytes, and names the other files that people mistake for one.

ONNX has no identifier, so it is whatever is nothing else. None of the beginnings below is a
plausible start of its protobuf.
"""

from __future__ import annotations

import re

from edgefuse.errors import ModelError

_FLATBUFFER_IDENTIFIERS = {b"TFL3": "tflite", b"CIR0": "circle", b"TOSA": "tosa"}
_ONNX_PRODUCER = rb"\x08.\x12"
"""How most ONNX files start. The producer's name follows, where a flatbuffer has its identifier."""
_HEAD_BYTES = 1024
_SHORTEST_MODEL = 8

_TEXT = rb"(\xef\xbb\xbf)?\s*"
_EXPORT = "Export the model to ONNX or TFLite."
_UNPACK = "Unpack it, and load the model inside."
_OTHER_FILES = {
    rb"version https://git-lfs": (
        "a Git LFS pointer, which stands in for the model. Fetch the real file with `git lfs pull`."
    ),
    _TEXT + rb"(?i:<!doctype html|<html|<head|<body|<\?xml|<!--)": (
        "an HTML or XML page. If it was downloaded, the server sent an error or a web page: look "
        "for the address of the raw file."
    ),
    rb"PK\x03\x04.{26,300}/data\.pkl|\x80[\x02-\x05](\x95.{8})?\x8a\n\x6c\xfc\x9c\x46": (
        "a PyTorch checkpoint. Export the model with torch.onnx.export."
    ),
    rb"PK\x03\x04.{26}metadata\.json|\x89HDF\r\n": f"a Keras or HDF5 file. {_EXPORT}",
    rb"PK\x03\x04|PK\x05\x06|\0{1,7}PK\x03\x04": f"a zip archive. {_UNPACK}",
    rb"\x1f\x8b|\xfd7zXZ\0|BZh[1-9]|\x28\xb5\x2f\xfd|7z\xbc\xaf|[^\x08].{256}ustar(\0|  \0)": (
        f"a compressed file or an archive. {_UNPACK}"
    ),
    rb"\x80[\x02-\x05]": f"a Python pickle, which edgefuse never opens. {_EXPORT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which has weights and no graph. {_EXPORT}",
    rb"GGUF": f"a GGUF file, which has weights and no graph. {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own format. Load the .onnx file that it was made from.",
    rb".{4}ET\d\d": f"an ExecuTorch program. {_EXPORT}",
    rb"ML\xefR": "MLIR bytecode. For TOSA, write a .tosa file with `tosa-translate --serialize`.",
    rb"\x89PNG|\xff\xd8\xff|RIFF|\x93NUMPY": "an image, a sound or an array, and not a model.",
    rb"\0{8}": "zeros where its header should be, as an unfinished download leaves it.",
    rb"[\t\n\r -~]+\Z": "text, and not a model. If it was downloaded, read it: it may be an error.",
}


def importer_for(data: memoryview, name: str) -> str:
    """The package of `edgefuse.importers` that reads `data`."""
    head = bytes(data[:_HEAD_BYTES])
    if re.match(_ONNX_PRODUCER, head, re.DOTALL):
        return "onnx"
    if head[4:8] in _FLATBUFFER_IDENTIFIERS:
        return _FLATBUFFER_IDENTIFIERS[head[4:8]]
    for beginning, description in _OTHER_FILES.items():
        if re.match(beginning, head, re.DOTALL):
            raise ModelError(f"{name} is {description}")
    if len(head) < _SHORTEST_MODEL:
        raise ModelError(f"{name} is {f'cut short: it has {len(head)} bytes' if head else 'empty'}")
    return "onnx"
