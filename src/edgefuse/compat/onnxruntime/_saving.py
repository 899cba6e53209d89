"""`optimized_model_filepath`. Applications load that file the next time, so it gets a copy of the
model. What edgefuse has made of the model is in the cache."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path

from edgefuse.compat.onnxruntime._exceptions import Fail
from edgefuse.compat.onnxruntime._file import File

_ENTRY = "session.optimized_model_external_initializers_"
_LEAST_BYTES = 1024


def save(file: File, path: Path, entries: Mapping[str, str]) -> None:
    source, name = file.content.path, entries.get(f"{_ENTRY}file_name")
    if path.suffix == ".ort":
        warnings.warn(f"{path} is not written: edgefuse has a cache", stacklevel=3)
    elif source is None or not _is_same(path, Path(source)):
        try:
            if name or file.has_external_data:
                least = int(entries.get(f"{_ENTRY}min_size_in_bytes", _LEAST_BYTES))
                _save_in_two(file, path, name or f"{path.name}.data", least)
            else:
                path.write_bytes(file.content.view())
        except (OSError, ValueError) as error:
            raise Fail(f"cannot save the model as {path}: {error}") from error


def _is_same(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def _save_in_two(file: File, path: Path, name: str, least: int) -> None:
    """Initializers of at least `least` bytes go into the file `name`, beside the model."""
    from onnx import external_data_helper as external

    model, target = file.whole(), path.parent / name
    folder = Path(file.content.path or ".").parent
    for tensor in filter(external.uses_external_data, model.graph.initializer):
        if _is_same(target, folder / external.ExternalDataInfo(tensor).location):
            raise ValueError(f"that would overwrite {target}, which holds its weights")
    external.load_external_data_for_model(model, str(folder))
    with target.open("wb") as weights:
        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) >= max(least, 1):
                external.set_external_data(tensor, name, weights.tell(), len(data))
                weights.write(data)
                tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
