"""PyArmNN's inference calls: `import edgefuse.compat.armnn as ann`.

`GpuAcc` is the `opencl` backend, `CpuAcc` is `cpu`, and `CpuRef` is `reference`.
"""

from edgefuse.compat.armnn._parsers import INetwork, IOnnxParser, ITfLiteParser, TfLiteParserOptions
from edgefuse.compat.armnn._runtime import (
    BackendId,
    CreationOptions,
    IDeviceSpec,
    INetworkProperties,
    IOptimizedNetwork,
    IRuntime,
    Optimize,
    OptimizerOptions,
)
from edgefuse.compat.armnn._tensors import (
    ConstTensor,
    DataType_Boolean,
    DataType_Float16,
    DataType_Float32,
    DataType_QAsymmS8,
    DataType_QAsymmU8,
    DataType_QSymmS8,
    DataType_QSymmS16,
    DataType_Signed32,
    DataType_Signed64,
    Tensor,
    TensorInfo,
    TensorShape,
    dequantize,
    make_input_tensors,
    make_output_tensors,
    quantize,
    workload_tensors_to_ndarray,
)

ARMNN_VERSION = "22.0.0"
"""The version of Arm NN whose calls these are."""

__all__ = [
    "ARMNN_VERSION",
    "BackendId",
    "ConstTensor",
    "CreationOptions",
    "DataType_Boolean",
    "DataType_Float16",
    "DataType_Float32",
    "DataType_QAsymmS8",
    "DataType_QAsymmU8",
    "DataType_QSymmS8",
    "DataType_QSymmS16",
    "DataType_Signed32",
    "DataType_Signed64",
    "IDeviceSpec",
    "INetwork",
    "INetworkProperties",
    "IOnnxParser",
    "IOptimizedNetwork",
    "IRuntime",
    "ITfLiteParser",
    "Optimize",
    "OptimizerOptions",
    "Tensor",
    "TensorInfo",
    "TensorShape",
    "TfLiteParserOptions",
    "dequantize",
    "make_input_tensors",
    "make_output_tensors",
    "quantize",
    "workload_tensors_to_ndarray",
]
