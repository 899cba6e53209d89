"""Element types, and the data of the tensors in a file or beside it."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgefuse import limits, system
from edgefuse.dtypes import BOOL, F32, F64, I64, U32, U64, Array, DType, dtype_named, unsigned
from edgefuse.errors import ModelError
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.wire import FLOAT_SPAN, RAW_SPAN

_TYPE_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
"""By their number in `TensorProto.DataType`."""


def element_type(code: int) -> DType:
    return dtype_named(_TYPE_NAMES[code] if 0 <= code < len(_TYPE_NAMES) else f"number {code}")


def type_code(dtype: DType) -> int:
    return _TYPE_NAMES.index(dtype.name)


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


class Storage:
    """The model's own bytes, and the files beside it, each mapped once."""

    def __init__(self, data: memoryview, folder: Path | None) -> None:
        self._data, self._folder = data, folder
        self.files: dict[Path, memoryview] = {}

    def array(self, tensor: pb.TensorProto) -> Array:
        """The tensor's data: a view of the file, unless it is small or packed."""
        try:
            dtype = element_type(tensor.data_type)
            shape = _checked_shape(tensor.dims, dtype, limits.MAX_TENSOR_BYTES)
            count = math.prod(shape)
            payload = self._payload(tensor, dtype, (count * dtype.bits + 7) // 8)
            return _decode(payload, dtype, count).reshape(shape)
        except ModelError as error:
            raise ModelError(f'tensor "{text(tensor.name)}": {error}') from error

    def dense(self, tensor: pb.SparseTensorProto) -> Array:
        values, places = self.array(tensor.values), self.array(tensor.indices)
        dtype = element_type(tensor.values.data_type)
        result = np.zeros(_checked_shape(tensor.dims, dtype, limits.MAX_FOLDED_BYTES), dtype.numpy)
        target = result.reshape(-1) if places.ndim == 1 else result
        places = places[:, None] if places.ndim == 1 else places
        if (
            places.dtype != np.int64
            or values.ndim != 1
            or places.shape != (values.size, target.ndim)
            or not target.ndim
            or ((places < 0) | (places >= target.shape)).any()
        ):
            raise ModelError(f'the indices of sparse tensor "{text(tensor.values.name)}" are wrong')
        target[tuple(places.T)] = values
        return result

    def _payload(self, tensor: pb.TensorProto, dtype: DType, nbytes: int) -> memoryview:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        if tensor.data_location == pb.TensorProto.EXTERNAL:
            start = _offset(entries.get("offset", "0"))
            length = _offset(entries.get("length", "0")) or nbytes
            location = entries.get("location", "")
            payload = self._mapped(location)[start : start + length]
            if len(payload) < length:
                raise ModelError(f'its data lies past the end of "{location}", which is cut short')
            return payload
        span = entries.get(RAW_SPAN, entries.get(FLOAT_SPAN) if dtype is F32 else None)
        if span is not None:
            first, _, last = span.partition(" ")
            return self._data[_offset(first) : _offset(last)]
        if tensor.HasField("raw_data"):
            return memoryview(tensor.raw_data)
        return _typed_data(tensor, dtype).view(np.uint8).data

    def _mapped(self, location: str) -> memoryview:
        if self._folder is None:
            raise ModelError(f'its data is in the file "{location}": load the model by its path')
        path = self._folder / location
        if path not in self.files:
            try:
                if not _is_inside(self._folder, Path(location)):
                    raise ModelError(f'its data file "{location}" is outside the model\'s folder')
                if not path.is_file():
                    raise ModelError(f'its data file "{location}" is missing from {self._folder}')
                with system.open_to_keep(path) as file:
                    empty = not path.stat().st_size
                    mapped = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError, RuntimeError) as error:
                raise ModelError(f'cannot read its data file "{location}": {error}') from error
            self.files[path] = memoryview(mapped)
        return self.files[path]


def _is_inside(folder: Path, location: Path) -> bool:
    if location.anchor or ".." in location.parts:
        return False
    folder, target = folder.resolve(), (folder / location).resolve()
    # In the Hugging Face cache, each file of REPO/snapshots/REVISION is a link into REPO/blobs.
    blobs = [above.parent / "blobs" for above in folder.parents if above.name == "snapshots"]
    return target.is_relative_to(folder) or target.parent in blobs


def _offset(digits: str) -> int:
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20):
        raise ModelError(f'"{digits}" is not an offset or a length')
    return int(digits)


def _checked_shape(dims: Sequence[int], dtype: DType, most_bytes: int) -> tuple[int, ...]:
    if len(dims) > limits.MAX_RANK:
        raise ModelError(f"it has {len(dims)} axes; the limit is {limits.MAX_RANK}")
    shape = tuple(dims)
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape {shape} is negative")
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > most_bytes:
        raise ModelError(f"its shape {shape} is over the limit of {most_bytes >> 30} GiB")
    return shape


def _typed_data(tensor: pb.TensorProto, dtype: DType) -> Array:
    """An array with the bytes that `raw_data` would hold."""
    fields: dict[DType, Sequence[float]] = {
        F32: tensor.float_data,
        F64: tensor.double_data,
        I64: tensor.int64_data,
        U64: tensor.uint64_data,
    }
    if dtype in fields:
        return np.array(fields[dtype], dtype.numpy)
    if dtype is U32:
        return np.array(tensor.uint64_data, np.uint64).astype(np.uint32)
    words = np.array(tensor.int32_data, np.int32).astype(unsigned(dtype.itemsize).numpy)
    if dtype.bits == 6:  # The one small type that this field holds unpacked.
        bits = np.unpackbits(words[:, None], axis=1, count=6, bitorder="little")
        return np.packbits(bits, bitorder="little")
    return words


def _decode(payload: memoryview, dtype: DType, count: int) -> Array:
    needed = (count * dtype.bits + 7) // 8
    if len(payload) != needed:
        raise ModelError(f"{count} of {dtype} take {needed} bytes, and it has {len(payload)}")
    raw = np.frombuffer(payload, np.uint8)
    if dtype is BOOL:
        return np.not_equal(raw, 0)
    if dtype.bits < 8:
        bits = np.unpackbits(raw, count=count * dtype.bits, bitorder="little")
        raw = np.packbits(bits.reshape(count, dtype.bits), axis=1, bitorder="little").ravel()
    return raw.view(dtype.numpy)
