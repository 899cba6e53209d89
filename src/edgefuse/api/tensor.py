"""Tensors in a device's memory, and their mappings into the host's."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edgefuse.arguments import checked_integers, checked_shape
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.importers import Quantization
from edgefuse.runtime import dlpack
from edgefuse.runtime.overlap import overlap
from edgefuse.runtime.region import Region
from edgefuse.session.backing import Backing
from edgefuse.session.foreign import host_array

if TYPE_CHECKING:
    from edgefuse.api.device import Device


class Tensor:
    """A shape, a type and strides over a device's memory. `Device.empty` and `wrap` make them."""

    def __init__(
        self,
        device: Device,
        backing: Backing,
        quantization: Quantization | None = None,
        window: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> None:
        whole = backing.region
        assert whole is not None
        self._backing: Backing | None = backing
        self._origin, self.shape = window or ((0,) * len(whole.shape), whole.shape)
        self.device, self.quantization = device, quantization
        self.dtype, self.strides = whole.dtype, whole.strides

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype}, on {self.device.backend})"

    def __enter__(self) -> Tensor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InputError("a Tensor cannot be pickled or copied; use its numpy()")

    def _open(self, writing: bool = False) -> tuple[Backing, Region]:
        backing = self._backing
        if backing is None:
            raise InputError("the tensor is closed")
        whole = backing.region
        if whole is None:
            raise InputError("the tensor's arena is released; call its acquire() first")
        if writing and not backing.writable:
            raise InputError("the tensor's memory is read-only")
        return backing, whole if whole.shape == self.shape else whole.part(self._origin, self.shape)

    def _for_run(self, writing: bool) -> Region:
        backing, region = self._open(writing)
        if backing.mappings and any(mapping._covers(region) for mapping in backing.mappings):
            raise InputError("the tensor is mapped; unmap it first")
        return region

    @property
    def native(self) -> Any:
        """A NumPy array on `cpu`, the whole `pyopencl.Buffer` on `opencl`, and a device address on
        `cuda` and `vulkan`."""
        backing, region = self._open()
        return backing.sharing.native(region)

    @property
    def offset(self) -> int:
        """Bytes from the start of the buffer to the first element."""
        return self._open()[1].address.offset

    def map(self, mode: Literal["r", "w", "rw"] = "rw", *, blocking: bool = True) -> Mapping:
        """Gives the host the elements until the mapping is unmapped."""
        if mode not in ("r", "w", "rw"):
            raise InputError(f'mode must be "r", "w" or "rw", not {mode!r}')
        mapping = Mapping(self, mode)
        if blocking:
            mapping.wait()
        return mapping

    def numpy(self) -> Array:
        """A copy of the elements."""
        backing, region = self._open()
        backing.sharing.settle()
        return region.read()

    def copy_from(self, array: Any) -> None:
        """Sets the elements from an array, DLPack object or Tensor of this shape and type."""
        data = array._open()[1] if isinstance(array, Tensor) else host_array(array)
        if data is None:
            raise InputError(f"copy_from takes an array or a Tensor, not {type(array).__name__}")
        if (data.shape, data.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"the tensor is {self.dtype} of shape {self.shape}, and the data is {data.dtype} "
                f"of shape {data.shape}"
            )
        backing, region = self._open()[0], self._for_run(writing=True)
        backing.sharing.settle()
        if isinstance(data, Region):
            array._open()[0].sharing.settle()
            (data.copied() if overlap(data, region) else data).copy_to(region)
        else:
            region.write(data)

    def sub(self, origin: Any, shape: Any) -> Tensor:
        """A box of this tensor's elements. It shares their memory, and keeps it alive."""
        backing = self._open()[0]
        origin, shape = checked_integers("origin", origin), checked_shape(shape)
        if not len(origin) == len(shape) == len(self.shape):
            raise InputError(
                f"origin {origin} and shape {shape} must each have {len(self.shape)} axes"
            )
        for axis, (start, size, limit) in enumerate(zip(origin, shape, self.shape, strict=True)):
            if start + size > limit:
                raise InputError(
                    f"the sub-tensor ends at {start + size} on axis {axis}, which is out of the "
                    f"bounds of shape {self.shape}"
                )
        quantization = self.quantization
        if quantization and quantization.axis is not None:
            start, size = origin[quantization.axis], shape[quantization.axis]
            whole: tuple[Any, ...] = quantization[:2]
            parts = [x[start : start + size] if np.ndim(x) else x for x in whole]
            quantization = Quantization(parts[0], parts[1], quantization.axis)
        window = (tuple(map(operator.add, self._origin, origin)), shape)
        return Tensor(self.device, backing, quantization, window)

    def close(self) -> None:
        """Ends this tensor's mappings. The memory goes once no sub-tensor or array uses it."""
        backing, self._backing = self._backing, None
        for mapping in list(backing.mappings if backing else ()):
            if mapping._tensor is self:
                mapping.unmap()

    def __dlpack_device__(self) -> tuple[int, int]:
        backing, region = self._open()
        if region.array is not None:
            return dlpack.CPU, 0
        return backing.sharing.dlpack_place(region)[:2]

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        backing, region = self._open()
        backing.sharing.settle()
        options = {name: value for name, value in options.items() if value is not None}
        if region.array is not None:
            return region.array.__dlpack__(**options)
        device = tuple(options.get("dl_device", self.__dlpack_device__()))
        if device == (dlpack.CPU, 0) and options.get("copy", True):
            return self.numpy().__dlpack__(**options)
        if device != self.__dlpack_device__():
            raise BufferError(f"the tensor is on {self.device.name}, not on device {device}")
        if "dlpack" not in self.device.exports:
            raise BufferError(f"{self.device.name} lends no memory; ask for a copy on the host")
        region = region.copied() if options.get("copy") else region
        return dlpack.lend(region, backing.sharing.dlpack_place(region))


class Mapping:
    """A tensor's elements as a NumPy array.

    The array is the tensor's own memory where the host can reach that, and else a copy that
    `unmap` sends back. Either way it stays safe to touch for as long as it exists.
    """

    def __init__(self, tensor: Tensor, mode: str) -> None:
        backing, region = tensor._open(writing="w" in mode)
        self._tensor, self._writes = tensor, "w" in mode
        self._wait: Callable[[], None] | None = backing.sharing.settle
        if region.array is not None:
            array = region.array.view()
        else:
            if any(other._conflicts(region, self._writes) for other in backing.mappings):
                raise InputError("the tensor is mapped already; unmap it first")
            # Also for "w": elements that the caller leaves alone must keep their values.
            array = np.empty(region.shape, region.dtype)
            if region.nbytes:
                self._wait = backing.sharing.start_reading(region.gathered().address, array)
            array = array.view()
        array.flags.writeable = self._writes
        self._held: tuple[Backing, Region, Array] | None = (backing, region, array)
        if region.dma_buf:
            region.dma_buf.begin(self._writes)
        backing.mappings.append(self)

    def _covers(self, region: Region) -> bool:
        return self._held is not None and overlap(self._held[1], region)

    def _conflicts(self, region: Region, writes: bool) -> bool:
        return (writes or self._writes) and self._covers(region)

    def wait(self) -> Array:
        """Returns the array, once it holds the elements."""
        if self._held is None:
            raise InputError("the mapping is unmapped")
        if self._wait:
            self._wait()
            self._wait = None
        return self._held[2]

    @property
    def array(self) -> Array:
        return self.wait()

    def unmap(self) -> None:
        if self._held is None:
            return
        backing, region, array = self._held
        try:
            self.wait()
            if self._writes and region.array is None:
                region.write(array)
        finally:
            self._held = self._wait = None
            backing.mappings.remove(self)
            if region.dma_buf:
                region.dma_buf.end(self._writes)

    def __enter__(self) -> Array:
        return self.wait()

    def __exit__(self, *_: object) -> None:
        self.unmap()
