"""Devices: finding them, and making tensors on them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgefuse.api.tensor import Tensor
from edgefuse.arguments import checked_dtype, checked_integers, checked_quantization, checked_shape
from edgefuse.errors import DeviceError, InputError
from edgefuse.runtime import discovery
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.region import dense_strides, elements_are_apart
from edgefuse.runtime.sharing import Sharing, sharing_of
from edgefuse.session.arena import SharedArena, checked_arena
from edgefuse.session.backing import Backing


class Device:
    """One processor, as one backend sees it. `ef.device` and `ef.devices` give them."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.target = driver, driver.target
        self.backend, self.name, self.kind = driver.backend, driver.name, driver.kind

    @classmethod
    def from_opencl(cls, queue: Any) -> Device:
        """The device of a `pyopencl.CommandQueue`. All work goes into that queue."""
        import pyopencl

        from edgefuse.runtime.opencl import OpenCLDriver

        if not isinstance(queue, pyopencl.CommandQueue):
            raise InputError(f"a pyopencl.CommandQueue is needed, not {type(queue).__name__}")
        return cls(OpenCLDriver(queue))

    def __repr__(self) -> str:
        return f"Device({self.backend}: {self.name})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._driver is self._driver

    def __hash__(self) -> int:
        return hash(self._driver)

    def __reduce__(self) -> tuple[Any, ...]:
        found = devices_of(self.backend)
        if self not in found:
            raise InputError("a device that works in the caller's own queue cannot be pickled")
        return device, (f"{self.backend}:{found.index(self)}",)

    @property
    def _sharing(self) -> Sharing:
        return sharing_of(self._driver)

    @property
    def imports(self) -> tuple[str, ...]:
        """The kinds of memory that it can use with no copy."""
        return self._sharing.imports

    @property
    def exports(self) -> tuple[str, ...]:
        """The ways in which others can use its tensors with no copy."""
        return self._sharing.exports

    def empty(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        strides: Sequence[int] | None = None,
        quantization: Any = None,
        arena: SharedArena | None = None,
    ) -> Tensor:
        """A new tensor, with no particular content. Strides are in bytes."""
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
        strides = _checked_strides(shape, dtype, strides)
        quantization = checked_quantization(quantization, shape, dtype)
        if arena is not None and checked_arena(arena)._driver is not self._driver:
            raise InputError(f"the arena is on {Device(arena._driver)}, not on {self}")
        backing = Backing(self._sharing, self._sharing.empty(shape, dtype, strides))
        if arena is not None:
            arena._adopt(backing)
        return Tensor(self, backing, quantization)

    def can_wrap(self, x: Any) -> bool:
        with suppress(InputError):
            self.wrap(x).close()
            return True
        return False

    def wrap(
        self, x: Any, *, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """A tensor over the memory of `x`, which it keeps alive. Nothing is ever copied."""
        from edgefuse.session import wrapping

        shape = None if shape is None else checked_shape(shape)
        dtype = None if dtype is None else checked_dtype(dtype)
        try:
            tensor = Tensor(self, wrapping.wrap(self._sharing, x, shape, dtype))
            checked_dtype(tensor.dtype)
        except InputError as error:
            raise InputError(f"cannot wrap the {type(x).__name__}: {error}") from error
        return tensor

    def wrap_fd(
        self,
        fd: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        *,
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """A tensor over a dma-buf or any other mappable descriptor, which may then be closed."""
        from edgefuse.session import wrapping

        fd, offset = checked_integers("the descriptor and its offset", (fd, offset))
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
        strides = _checked_strides(shape, dtype, strides)
        try:
            return Tensor(self, wrapping.wrap_fd(self._sharing, fd, shape, dtype, offset, strides))
        except InputError as error:
            raise InputError(f"cannot wrap descriptor {fd}: {error}") from error


def _checked_strides(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: Sequence[int] | None
) -> tuple[int, ...]:
    if strides is None:
        return dense_strides(shape, dtype.itemsize)
    strides = checked_integers("strides", strides)
    if len(strides) != len(shape):
        raise InputError(f"strides {strides} must have as many axes as shape {shape}")
    if any(n % dtype.itemsize for n in strides) or not elements_are_apart(
        shape, strides, dtype.itemsize
    ):
        raise InputError(
            f"strides {strides} split or overlap elements of {dtype} in shape {shape}; strides "
            "are in bytes"
        )
    return strides


def devices_of(backend: str) -> list[Device]:
    return [Device(driver) for driver in discovery.drivers(backend)]


def devices() -> list[Device]:
    """Every device of every backend that is present, each backend's best first."""
    found = []
    for backend in discovery.BACKENDS:
        with suppress(DeviceError):
            found += devices_of(backend)
    return found


def parse_name(name: object) -> tuple[str, int]:
    """The backend and the device's number. No driver is opened."""
    backend, colon, number = name.partition(":") if isinstance(name, str) else ("", "", "")
    if backend not in discovery.BACKENDS or (colon and not (number.isascii() and number.isdigit())):
        known = ", ".join(f'"{known}"' for known in discovery.BACKENDS)
        raise InputError(f'there is no backend {name!r}; there are {known}, and "opencl:1"')
    return backend, int(number or 0)


def device(name: str) -> Device:
    """The best device of a backend, or with `"opencl:1"` the next."""
    backend, number = parse_name(name)
    found = devices_of(backend)
    if number >= len(found):
        listed = ", ".join(f"{backend}:{n} ({each.name})" for n, each in enumerate(found))
        raise DeviceError(f"there is no device {name}; there is {listed}")
    return found[number]
