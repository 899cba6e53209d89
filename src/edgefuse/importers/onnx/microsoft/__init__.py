"""The `com.microsoft` operators that ONNX Runtime's optimizer and quantizer write into files."""

from edgefuse.importers.onnx.microsoft import (  # noqa: F401
    attention,
    fused,
    packed,
    quantized,
    transformer,
)
