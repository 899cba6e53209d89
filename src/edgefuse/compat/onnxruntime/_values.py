"""`OrtValue`: an array on the host, a Tensor on a device, or a sequence of arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.compat._errors import RunError, raising
from edgefuse.compat.onnxruntime._devices import device_for
from edgefuse.dtypes import Array, dtype_of
from edgefuse.runtime import dlpack

Held = Array | ef.Tensor | list[Array] | None
"""None is an optional that is empty."""
_TYPE_NAMES = {"float32": "float", "float64": "double"}


def tensor_type(dtype: np.dtype[Any]) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


def _numpy_type(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type or from ONNX's number for it."""
    if isinstance(element_type, int):
        from edgefuse.importers.onnx import tensors

        return tensors.element_type(element_type).numpy
    return dtype_of(np.dtype(element_type)).numpy


def allocated(device: ef.Device | None, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    return np.empty(shape, dtype) if device is None else device.empty(tuple(shape), dtype)


def at_address(
    device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int
) -> OrtValue:
    """A value over memory that the caller keeps alive."""
    device, dtype = device_for(device_type, device_id), _numpy_type(element_type)
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0:
        raise RunError(f"{shape} is not a shape")
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return OrtValue(allocated(device, shape, dtype))
    if not address:
        raise RunError(f"a tensor of shape {shape} cannot be at address 0")
    layout = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    data = np.asarray(SimpleNamespace(__array_interface__=layout))
    if device is None:
        return OrtValue(data.view(dtype).reshape(shape))
    if device.backend != "cuda":
        raise RunError(f"{device.backend} memory has no addresses: bind an OrtValue")
    memory = dlpack.CudaBytes(data, device._driver.ordinal)  # type: ignore[attr-defined]
    return OrtValue(device.wrap(memory, shape=shape, dtype=dtype))


class OrtValue:
    """`OrtValue(tensor)` stands for any `edgefuse.Tensor`, and copies nothing."""

    def __init__(self, held: Held) -> None:
        self._held = held

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the host, it is the array's own memory."""
        array, device = np.asarray(numpy_obj, order="C"), device_for(device_type, device_id)
        with raising(RunError):
            dtype_of(array.dtype)
            if device is None:
                return cls(array)
            tensor = device.empty(array.shape, array.dtype)
            tensor.copy_from(array)
        return cls(tensor)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        dtype = _numpy_type(onnx_element_type)
        if dtype_of(dtype).bits != 8 * data.itemsize:
            raise RunError(f"an array of {data.dtype} cannot hold one {dtype} in each element")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls(allocated(device_for(device_type, device_id), shape, _numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        kind, number = dlpack.device_of(data) or (None, 0)
        device = device_for("cuda", number) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None
        with raising(RunError):
            return cls(ef.device("cpu").wrap(data).native if device is None else device.wrap(data))

    @property
    def _tensor(self) -> Array | ef.Tensor:
        if self._held is None or isinstance(self._held, list):
            raise RunError("the OrtValue is not a tensor")
        return self._held

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if isinstance(self._held, list):
            return f"seq({tensor_type(self._held[0].dtype) if self._held else ''})"
        return tensor_type(self._tensor.dtype)

    def element_type(self) -> int:
        from edgefuse.importers.onnx.tensors import type_code

        return type_code(dtype_of(self._tensor.dtype))

    def tensor_size_in_bytes(self) -> int:
        return (math.prod(self._tensor.shape) * dtype_of(self._tensor.dtype).bits + 7) // 8

    def device_name(self) -> str:
        return self._held.device.backend if isinstance(self._held, ef.Tensor) else "cpu"

    def data_ptr(self) -> int:
        """On `opencl`, the handle of the buffer."""
        x = self._tensor.native if isinstance(self._tensor, ef.Tensor) else self._tensor
        return x.ctypes.data if isinstance(x, np.ndarray) else int(getattr(x, "int_ptr", x))

    def numpy(self) -> Array:
        """The value's own memory on the host, and else a copy."""
        return self._tensor.numpy() if isinstance(self._tensor, ef.Tensor) else self._tensor

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = data._tensor if isinstance(data, OrtValue) else data, self._tensor
        if source.dtype != target.dtype or math.prod(source.shape) != math.prod(target.shape):
            raise RunError(
                f"the OrtValue is {target.dtype} of shape {target.shape}, and the data is "
                f"{source.dtype} of shape {source.shape}"
            )
        stays = isinstance(target, ef.Tensor) and source.shape == target.shape
        source = source if stays else OrtValue(source).numpy().reshape(target.shape)
        if isinstance(target, ef.Tensor):
            target.copy_from(source)
        else:
            target[...] = source

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise RunError(f"there are {len(src)} sources and {len(dst)} destinations")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
