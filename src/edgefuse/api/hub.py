"""Models on the Hugging Face Hub: `hf://owner/repo/file`, or `hf://owner/repo@revision/file`."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from edgefuse.errors import InputError, ModelError


def download(address: str) -> Path:
    """The file's place in the Hub's own cache."""
    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f'"{address}" is not of the form hf://owner/repo/file')
    owner, (repository, _, revision), file = parts[0], parts[1].partition("@"), parts[2]
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(f"{owner}/{repository}", file, revision=unquote(revision) or None)
        )
    except Exception as error:  # Each version of the client raises its own HTTP library's errors.
        raise ModelError(f"cannot download {address}: {error}") from error


def download_external_data(address: str, data: memoryview) -> bool:
    """Fetches the files that an ONNX model names beside itself. False if it names none."""
    from google.protobuf.message import DecodeError, Message

    from edgefuse.importers.onnx.messages import pb
    from edgefuse.importers.onnx.wire import without_weights

    try:
        pending: list[Any] = [pb.ModelProto.FromString(without_weights(data))]
    except (ModelError, DecodeError):
        return False
    locations = set()
    while pending:
        message = pending.pop()
        if isinstance(message, pb.TensorProto):
            locations |= {str(e.value) for e in message.external_data if e.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if isinstance(value, Message) else value
    paths = [PurePosixPath(location) for location in sorted(locations)]
    inside = [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    for path in inside:
        download(f"{address.rpartition('/')[0]}/{path}")
    return bool(inside)
