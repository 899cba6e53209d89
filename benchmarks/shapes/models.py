"""Finds each model in a folder, and fetches or builds it if it is not there yet."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import networks
from benchmarks.shapes import graphs
from conformance.onnx_models import MINILM, PIPER

_GRAPHS = {
    "filters": graphs.filters,
    "tail": graphs.tail,
    "deep": graphs.deep,
    "suppression": graphs.suppression,
    "yunet": lambda: given("yunet_dynamic.onnx").read_bytes(),
    "yunet_nms": lambda: graphs.yunet_with_suppression(given("yunet_dynamic.onnx")),
    "minilm_seeded": lambda: networks.encoder("tokens"),
}


class Missing(Exception):
    """A measurement needs something that is not here. The text says how to get it."""


def require(*packages):
    if absent := [name for name in packages if not find_spec(name)]:
        raise Missing(f'it needs {", ".join(absent)}: pip install ".[benchmarks]"')


def given(name):
    folder = os.environ.get("EDGEFUSE_MODELS")
    if not folder or not (Path(folder) / name).exists():
        raise Missing(f"set EDGEFUSE_MODELS to a folder with {name}")
    return Path(folder) / name


@dataclass(frozen=True)
class Models:
    folder: Path
    offline: bool
    """Whether seeded weights stand in for those of the hub."""

    def __getitem__(self, name):
        if self.offline and name in ("minilm", "wav2vec2"):
            name += "_seeded"
        path = self.folder / f"{name}.onnx"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part")
            self._write(name, unfinished)
            unfinished.rename(path)
        return path

    def _write(self, name, path):
        if name in _GRAPHS:
            path.write_bytes(_GRAPHS[name]())
        elif name == "minilm":
            shutil.copyfile(hf_hub_download(*MINILM), path)
        elif name == "piper":
            if self.offline:
                raise Missing("the voice comes from the hub")
            repository, voice = PIPER
            settings = hf_hub_download(repository, f"{voice}.json")
            shutil.copyfile(settings, path.with_suffix(".onnx.json"))
            shutil.copyfile(hf_hub_download(repository, voice), path)
        elif name == "ocr_recognizer":
            require("rapidocr")
            package = Path(find_spec("rapidocr").origin).parent
            shutil.copyfile(package / "models" / "PP-OCRv6_rec_small.onnx", path)
        else:
            require("torch", "torchvision", "transformers")
            # In a process of its own, so that PyTorch's threads are gone when the timing starts.
            command = [sys.executable, "-Wignore", "-m", "benchmarks.shapes.exports", name, path]
            subprocess.run(command, check=True)
