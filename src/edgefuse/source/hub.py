"""Models on the Hugging Face Hub: `hf://owner/repo/file`, in any form that the Hub's client reads.

For example, `hf://datasets/owner/repo@refs/pr/3/folder/model.onnx`.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import huggingface_hub

from edgefuse.errors import InputError, ModelError

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_CACHED: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
"""Asks for no file, since the client refuses a snapshot that lacks one of those asked for."""


def _parse(address: str, *, folder: bool = False) -> HfUri:
    if not hasattr(huggingface_hub, "parse_hf_uri"):
        raise ModelError(
            f"cannot read {address}: hf:// needs huggingface-hub 1.16, and this is "
            f"{huggingface_hub.__version__}. Upgrade it, or load the model by its path"
        )
    from huggingface_hub.errors import HfUriError

    expected = f'"{address}" is not of the form hf://owner/repo{"" if folder else "/file"}'
    try:
        place = huggingface_hub.parse_hf_uri(address)
    except HfUriError as error:
        raise InputError(f"{expected}: {error.msg}") from error
    if place.is_bucket:
        raise InputError(f"{expected}: it is in a bucket. Download it, and load it by its path")
    if not (folder or place.path_in_repo):
        raise InputError(f"{expected}: it names no file")
    return place


def _fetch(place: HfUri, shown: str) -> Path:
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                place.id, place.path_in_repo, repo_type=place.type, revision=place.revision
            )
        )
    except Exception as error:  # Each version of the client raises its own HTTP library's errors.
        raise ModelError(f"cannot download {shown}: {error}") from error


def download(address: str) -> Path:
    """The file's place in the Hub's own cache."""
    return _fetch(_parse(address), address)


def is_root(address: str) -> bool:
    """Whether the address is that of a whole repository."""
    return not _parse(address, folder=True).path_in_repo


def list_files(address: str) -> list[str]:
    """The paths below a folder. Where the Hub cannot be asked, those that its cache has."""
    place = _parse(address.rstrip("/"), folder=True)
    where: dict[str, Any] = {"repo_type": place.type, "revision": place.revision}
    try:
        names = huggingface_hub.list_repo_files(place.id, **where)
    except Exception as error:
        try:
            root = Path(str(huggingface_hub.snapshot_download(place.id, **_CACHED, **where)))
        except OSError:
            raise ModelError(f"cannot list the files of {address}: {error}") from error
        names = [path.relative_to(root).as_posix() for path in root.rglob("*")]
    below = f"{place.path_in_repo}/" if place.path_in_repo else ""
    return [name.removeprefix(below) for name in names if name.startswith(below)]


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
    model = _parse(address)
    for path in inside:
        beside = PurePosixPath(model.path_in_repo).parent / path
        _fetch(replace(model, path_in_repo=str(beside)), f"{path}, the external data of {address}")
    return bool(inside)
