"""PyArmNN's tensors, and its functions on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse.compat._errors import ArgumentError, ArgumentTypeError, RunError
from edgefuse.dtypes import Array
from edgefuse.importers import TensorSpec

DataType_Float16 = 0
DataType_Float32 = 1
DataType_QAsymmU8 = 2
DataType_Signed32 = 3
DataType_Boolean = 4
DataType_QSymmS16 = 5
DataType_QSymmS8 = 7
DataType_QAsymmS8 = 8
DataType_Signed64 = 10

_DTYPES = {
    DataType_Float16: "float16",
    DataType_Float32: "float32",
    DataType_QAsymmU8: "uint8",
    DataType_Signed32: "int32",
    DataType_Boolean: "bool",
    DataType_QSymmS16: "int16",
    DataType_QSymmS8: "int8",
    DataType_QAsymmS8: "int8",
    DataType_Signed64: "int64",
}
_DATA_TYPES = {dtype: data_type for data_type, dtype in _DTYPES.items()}
_QUANTIZED = ("uint8", "int8", "int16")


class TensorShape(tuple[int, ...]):
    def GetNumDimensions(self) -> int:
        return len(self)

    def GetNumElements(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return (
            f"TensorShape{{Shape({', '.join(map(str, self))}), NumDimensions: {len(self)}, "
            f"NumElements: {self.GetNumElements()}}}"
        )


@dataclass(frozen=True)
class TensorInfo:
    _shape: TensorShape
    _data_type: int
    _scale: float = 0.0
    _offset: int = 0

    def GetShape(self) -> TensorShape:
        return self._shape

    def GetNumDimensions(self) -> int:
        return len(self._shape)

    def GetNumElements(self) -> int:
        return math.prod(self._shape)

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * np.dtype(_DTYPES[self._data_type]).itemsize

    def GetDataType(self) -> int:
        return self._data_type

    def GetQuantizationScale(self) -> float:
        return self._scale

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def IsQuantized(self) -> bool:
        return _DTYPES[self._data_type] in _QUANTIZED

    def __str__(self) -> str:
        return (
            f"TensorInfo{{DataType: {self._data_type}, IsQuantized: {self.IsQuantized():d}, "
            f"QuantizationScale: {self._scale:f}, QuantizationOffset: {self._offset}, "
            f"NumDimensions: {len(self._shape)}, NumElements: {self.GetNumElements()}}}"
        )


Binding = tuple[int, TensorInfo]


def tensor_info(spec: TensorSpec, shape: Iterable[int]) -> TensorInfo:
    if spec.dtype.name not in _DATA_TYPES:
        raise RunError(f'"{spec.name}" is {spec.dtype}, for which PyArmNN has no type')
    scale, offset = spec.quantization[:2] if spec.quantization else (0.0, 0)
    first = float(np.ravel(scale)[0]), int(np.ravel(offset)[0])
    return TensorInfo(TensorShape(shape), _DATA_TYPES[spec.dtype.name], *first)


class _Memory:
    def __init__(self, info: TensorInfo, array: Array) -> None:
        self._info, self._array = info, array

    def get_memory_area(self) -> Array:
        return self._array

    def GetInfo(self) -> TensorInfo:
        return self._info

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> int:
        return self._info.GetDataType()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()


class Tensor(_Memory):
    """Room for an output."""

    def __init__(self, info: TensorInfo) -> None:
        super().__init__(info, np.zeros(info.GetNumElements(), _DTYPES[info.GetDataType()]))


class ConstTensor(_Memory):
    """An input. The data may have any shape with the right number of elements."""

    def __init__(self, info: TensorInfo, data: Array) -> None:
        dtype = _DTYPES[info.GetDataType()]
        if not isinstance(data, np.ndarray) or data.dtype != dtype:
            found = data.dtype if isinstance(data, np.ndarray) else type(data).__name__
            raise ArgumentTypeError(f"the tensor needs an array of {dtype}, not {found}")
        if data.size != info.GetNumElements():
            raise ArgumentError(
                f"the tensor has shape {tuple(info.GetShape())}, which an array of shape "
                f"{data.shape} does not fill"
            )
        super().__init__(info, data)


def make_input_tensors(
    inputs_binding_info: Sequence[Binding], input_data: Sequence[Array]
) -> list[tuple[int, ConstTensor]]:
    if len(inputs_binding_info) != len(input_data):
        raise ArgumentError(
            f"there are {len(inputs_binding_info)} bindings and {len(input_data)} arrays"
        )
    pairs = zip(inputs_binding_info, input_data, strict=True)
    return [(binding, ConstTensor(info, data)) for (binding, info), data in pairs]


def make_output_tensors(outputs_binding_info: Sequence[Binding]) -> list[tuple[int, Tensor]]:
    return [(binding, Tensor(info)) for binding, info in outputs_binding_info]


def workload_tensors_to_ndarray(
    workload_tensors: Sequence[tuple[int, Tensor | ConstTensor]],
) -> list[Array]:
    """Views, which the next run into the same tensors overwrites."""
    return [tensor.get_memory_area().reshape(tensor.GetShape()) for _, tensor in workload_tensors]


def _range(dtype: str) -> tuple[int, int]:
    if dtype not in (*_QUANTIZED, "int32"):
        raise ArgumentError(f"the type must be uint8, int8, int16 or int32, not {dtype}")
    info = np.iinfo(dtype)
    return info.min, info.max


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """Ties round away from zero."""
    least, most = _range(target_dtype)
    steps = float(np.float32(value) / np.float32(scale))
    return int(min(max(np.copysign(np.floor(abs(steps) + 0.5), steps) + offset, least), most))


def dequantize(value: int, scale: float, offset: int, from_dtype: str) -> float:
    least, most = _range(from_dtype)
    if not least <= value <= most:
        raise ArgumentError(f"{value} is outside the range of {from_dtype}")
    return float(np.float32(int(value) - offset) * np.float32(scale))
