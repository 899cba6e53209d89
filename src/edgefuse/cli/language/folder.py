"""Finds a decoder and its settings in a folder, on disk or on the Hugging Face Hub.

onnxruntime-genai   genai_config.json   tokenizer.json   model.onnx
optimum             config.json         tokenizer.json   model.onnx
onnx-community      config.json         tokenizer.json   onnx/model.onnx   onnx/model_q4.onnx
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefuse.cli import terminal
from edgefuse.errors import InputError, ModelError

_USUAL = ("model.onnx", "decoder_model_merged.onnx")
_LISTED = 12


def _is_remote(address: str) -> bool:
    return address.startswith("hf://")


def _local_files(root: Path) -> list[str]:
    """Those in it and one level below. A wrong folder may hold a whole disk."""
    try:
        names = os.listdir(root)
    except OSError as error:
        raise InputError(f"cannot read the folder {root}: {error.strerror}") from error
    return names + [path.relative_to(root).as_posix() for path in root.glob("*/*.onnx")]


def _number(text: str) -> int | float:
    """JSON has one kind of number, so `50.0` serves as a count."""
    return int(value) if (value := float(text)).is_integer() else value


@dataclass(frozen=True)
class Folder:
    address: str
    names: Collection[str]
    """Its files, as paths below it."""

    @classmethod
    def at(cls, address: str) -> Folder:
        if not _is_remote(address):
            return cls(address, _local_files(Path(address)))
        from edgefuse.source import hub

        return cls(address, hub.list_files(address))

    def place(self, name: str) -> str:
        return f"{self.address.rstrip('/')}/{name}"

    def text(self, name: str) -> str | None:
        if name not in self.names:
            return None
        path = Path(self.place(name))
        if _is_remote(self.address):
            from edgefuse.source import hub

            path = hub.download(self.place(name))
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {self.place(name)}: {error}") from error

    def setting(self, name: str, *keys: str, kind: Any) -> Any:
        """The value under these keys of a JSON file, or None if the file or a key is absent."""
        text = self.text(name)
        try:
            value = None if text is None else json.loads(text, parse_float=_number)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.place(name)} is not valid JSON: {error}") from error
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not isinstance(value, kind):
            raise ModelError(f"{self.place(name)}: {'.'.join(keys)} cannot be {value!r:.60}")
        return value


def _decoder_in(folder: Folder) -> str:
    if folder.setting("config.json", "is_encoder_decoder", kind=bool):
        raise ModelError(f"{folder.address} has an encoder too, and generate runs decoders alone")
    models = sorted(name for name in folder.names if name.endswith(".onnx"))
    if not models:
        raise ModelError(
            f"{folder.address} has no .onnx file. Export the model first, with "
            "`optimum-cli export onnx` or onnxruntime-genai's builder"
        )
    named = folder.setting("genai_config.json", "model", "decoder", "filename", kind=str)
    usual = [named, *(f"{below}{name}" for name in _USUAL for below in ("", "onnx/"))]
    chosen = next((name for name in usual if name in models), None)
    if len(models) == 1:
        return models[0]
    others = [name for name in models if name != chosen]
    listed = ", ".join(others[:_LISTED]) + (", ..." if len(others) > _LISTED else "")
    if chosen is None:
        raise InputError(f"{folder.address} has several models. Add one to the address: {listed}")
    terminal.note(f"Using {chosen}. For another, add it to the address: {listed}")
    return chosen


def locate(address: str) -> tuple[Folder, str]:
    """The folder that has the tokenizer, and the model's address. Either of them may be given."""
    model = address
    if not (address.endswith(".onnx") and not os.path.isdir(address)):
        given = Folder.at(address)
        model = given.place(_decoder_in(given))
    elif not (_is_remote(address) or os.path.exists(address)):
        raise InputError(f"there is no file {address}")
    beside = os.path.dirname(model) or "."
    folder = Folder.at(beside)
    if "tokenizer.json" not in folder.names and not _is_repository(beside):
        folder = Folder.at(
            os.path.dirname(beside if _is_remote(beside) else os.path.abspath(beside))
        )
    if "tokenizer.json" not in folder.names:
        raise ModelError(f"there is no tokenizer.json beside {model}, or in the folder above it")
    return folder, model


def _is_repository(address: str) -> bool:
    from edgefuse.source import hub

    return _is_remote(address) and hub.is_root(address)
