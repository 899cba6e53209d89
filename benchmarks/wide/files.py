"""Makes each architecture's file once, in a folder."""

import logging
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks.wide.names import QUANTIZED

FOLDER = platformdirs.user_cache_path("edgefuse-benchmarks") / "wide"


@dataclass(frozen=True)
class Files:
    folder: Path
    python: str | None = None
    """The interpreter that has PyTorch and the libraries, unless this process is to export."""

    def __getitem__(self, name):
        """The model's path, and its feeds."""
        path, (base, method) = self.folder / f"{name}.onnx", QUANTIZED.get(name, (name, None))
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part")
            if method:
                _quantize(*self[base], method, unfinished)
            elif self.python:
                module = "benchmarks.wide.architectures"
                subprocess.run(
                    [self.python, "-Wignore", "-m", module, name, unfinished], check=True
                )
            else:
                from benchmarks.wide.architectures import export

                export(name, unfinished)
            unfinished.rename(path)
        return path, {"x": np.load(self.folder / f"{base}.npy")}


def _quantize(source, feeds, method, path):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self, pending=iter([feeds])):  # noqa: B008
            return next(pending, None)

    logging.disable(logging.WARNING)
    if method == "static":
        # Seven bits, because without VNNI the peer's sums of two products saturate.
        options = {"per_channel": True, "reduce_range": True}
        kind = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Calibration(), activation_type=kind, **options)
    elif method == "dynamic":
        quantization.quantize_dynamic(source, path, reduce_range=True)
    else:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(source), block_size=32, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
