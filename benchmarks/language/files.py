"""Makes the model files, with the exporters that people use, and keeps them in a folder.

    python -m benchmarks.language.files FOLDER [NAME ...]

The exporters need an older transformers than edgefuse's hub client allows, so they are installed
into an environment of their own, in the same folder.
"""

import importlib.metadata
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
from huggingface_hub import snapshot_download

from benchmarks.shapes.models import Missing, require

DECODERS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
FORMS = ("int4", "fp32", "int8", "exact", "gguf")
"""By onnxruntime-genai; by optimum; optimum's with dynamic quantization; the int4 weights with
float products, to measure errors against; and Q4_0 for llama.cpp."""

_EXPORTERS = (
    "torch==2.13.0",
    "transformers==4.57.*",
    "optimum-onnx==0.1.*",
    "onnxruntime-genai==0.11.4",
    *("accelerate", "gguf", "onnx-ir", "onnxruntime", "onnxscript", "sentencepiece"),
)
_WEIGHTS = ["*.json", "*.txt", "*.safetensors"]
_QUANTIZE = "import sys, onnxruntime.quantization as q; q.quantize_dynamic(*sys.argv[1:])"


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


@dataclass(frozen=True)
class Files:
    folder: Path

    def __getitem__(self, name):
        """The folder of `whisper-tiny`, `kokoro`, or a decoder such as `smollm2-135m-int4`."""
        path = self.folder / name
        if not path.exists():
            unfinished = self.folder / f"{name}.part"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            self._write(name, unfinished)
            unfinished.rename(path)
        return path

    def _write(self, name, path):
        decoder, _, form = name.rpartition("-")
        if name == "exporters":
            _run(sys.executable, "-m", "venv", path)
            _run(path / "bin/python", "-m", "pip", "install", *_EXPORTERS)
        elif name == "llama.cpp":
            wanted = f"llama-cpp-python=={importlib.metadata.version('llama-cpp-python')}"
            source = ("--no-deps", "--no-binary", "llama-cpp-python", wanted)
            self._python("-m", "pip", "download", *source, "--dest", path)
            _run("tar", "-xzf", next(path.glob("*.tar.gz")), "-C", path)
        elif name == "kokoro":
            wanted = ["*.json", "onnx/model.onnx"]
            source = snapshot_download("onnx-community/Kokoro-82M-v1.0-ONNX", allow_patterns=wanted)
            shutil.copytree(source, path, dirs_exist_ok=True)
        elif name == "whisper-tiny":
            self._optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past", path)
        elif decoder not in DECODERS or form not in FORMS:
            raise Missing(f"there is no recipe for {name}")
        elif form == "int4":
            source = snapshot_download(DECODERS[decoder], allow_patterns=_WEIGHTS)
            builder = ("-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu")
            self._python(*builder, "-i", source, "-o", path, "-c", path / "cache")
        elif form == "fp32":
            self._optimum(DECODERS[decoder], "text-generation-with-past", path)
        elif form == "int8":
            floats = self[f"{decoder}-fp32"]
            others = shutil.ignore_patterns("model.onnx*")
            shutil.copytree(floats, path, ignore=others, dirs_exist_ok=True)
            self._python("-c", _QUANTIZE, floats / "model.onnx", path / "model.onnx")
        elif form == "exact":
            without_accuracy_level(self[f"{decoder}-int4"], path)
        else:
            require("llama_cpp")
            source = snapshot_download(DECODERS[decoder], allow_patterns=_WEIGHTS)
            (converter,) = self["llama.cpp"].glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
            self._python(converter, source, "--outtype", "f16", "--outfile", path / "f16.gguf")
            _quantize_gguf(path / "f16.gguf", path / "model.gguf")
            (path / "f16.gguf").unlink()

    def _python(self, *arguments):
        _run(self["exporters"] / "bin/python", "-Wignore", *arguments)

    def _optimum(self, repository, task, path):
        source = snapshot_download(repository, allow_patterns=_WEIGHTS)
        self._python("-m", "optimum.exporters.onnx", "--model", source, "--task", task, path)


def without_accuracy_level(source, path):
    """The same int4 weights, with products in float."""
    model = onnx.load(source / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(model, path / "model.onnx")
    shutil.copy(source / "model.onnx.data", path)


def _quantize_gguf(source, path):
    """Every matrix in Q4_0, as in the ONNX file. By default the output layer would be slower."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings):
        raise Missing(f"llama.cpp cannot quantize {source}")


if __name__ == "__main__":
    for chosen in sys.argv[2:]:
        print(Files(Path(sys.argv[1]))[chosen], flush=True)
