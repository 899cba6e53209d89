"""Checks what a caller passes to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from edgefuse.api.foreign import host_array, native_region
from edgefuse.api.source import Interface
from edgefuse.api.tensor import Tensor
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.importers import TensorSpec
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.overlap import overlapping
from edgefuse.runtime.region import Region, elements_are_apart

Data: TypeAlias = Array | Region
Drivers: TypeAlias = Sequence[Driver | None]
"""None stands for the reference backend."""
_NAMES_SHOWN = 12


def no_such(kind: str, name: object, specs: Sequence[TensorSpec]) -> InputError:
    names = [spec.name for spec in specs]
    listed = ", ".join(f'"{known}"' for known in names[:_NAMES_SHOWN]) or "none"
    message = f'the model has no {kind} "{name}"; it has {listed}'
    if len(names) > _NAMES_SHOWN:
        from difflib import get_close_matches

        close = "".join(f', such as "{near}"' for near in get_close_matches(str(name), names, 1))
        message += f" and {len(names) - _NAMES_SHOWN} more{close}"
    return InputError(message)


def _fits(wanted: Sequence[int | str | None], shape: Sequence[int]) -> bool:
    return len(wanted) == len(shape) and all(
        a == b for a, b in zip(wanted, shape, strict=True) if isinstance(a, int)
    )


def _hint(wanted: Sequence[int | str | None], shape: tuple[int, ...]) -> str:
    if _fits(wanted, (1, *shape)):
        return ". Add the batch axis: x[None]"
    if len(wanted) != 4 or len(shape) not in (3, 4):
        return ""
    full, batched = (1, *shape)[-4:], "x" if len(shape) == 4 else "x[None]"
    for perm, has, wants in (((0, 3, 1, 2), "NHWC", "NCHW"), ((0, 2, 3, 1), "NCHW", "NHWC")):
        if _fits(wanted, [full[axis] for axis in perm]):
            return f". It looks like {has}, and the model takes {wants}: {batched}.transpose{perm}"
    return ""


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is not None and not _fits(spec.shape, shape):
        hint = _hint(spec.shape, shape)
        raise InputError(f'input "{spec.name}" must have shape {spec.shape}, not {shape}{hint}')


def check_dtype(kind: str, spec: TensorSpec, dtype: np.dtype[Any]) -> None:
    if dtype != spec.dtype:
        hint = ""
        if kind == "input" and spec.quantization and dtype.kind == "f":
            scale, zero_point, _ = spec.quantization
            hint = f". It is quantized, with scale {scale} and zero point {zero_point}"
        raise InputError(f'{kind} "{spec.name}" must be {spec.dtype}, not {dtype}{hint}')


def _data(kind: str, spec: TensorSpec, x: object, drivers: Drivers) -> Data:
    data: Data | None
    try:
        if isinstance(x, Tensor):
            data = x._for_run(writing=kind == "output")
        elif isinstance(x, np.generic) and kind == "input":
            data = np.asarray(x)
        else:
            data = host_array(x)
            if data is None:
                data = native_region(x, drivers, writing=kind == "output")
    except InputError as error:
        raise InputError(f'{kind} "{spec.name}": {error}') from error
    if data is None:
        raise InputError(
            f'{kind} "{spec.name}" must be an array of {spec.dtype}, a Tensor or a DLPack object, '
            f"not {type(x).__name__}"
        )
    check_dtype(kind, spec, data.dtype)
    return data


def by_name(inputs: Sequence[TensorSpec], feeds: object) -> Mapping[str, Any]:
    if isinstance(feeds, Mapping):
        return feeds
    if not isinstance(feeds, Sequence) or isinstance(feeds, str | bytes):
        raise InputError(
            f"feeds must be a dict by name or a list in order, not {type(feeds).__name__}"
        )
    if len(feeds) != len(inputs):
        names = ", ".join(f'"{spec.name}"' for spec in inputs)
        raise InputError(f"the model takes {len(inputs)} inputs ({names}), not {len(feeds)}")
    return {spec.name: feed for spec, feed in zip(inputs, feeds, strict=True)}


def fed_specs(interface: Interface, feeds: Mapping[str, Any]) -> list[TensorSpec]:
    """The inputs that `feeds` is for, in the file's order."""
    specs = [*interface.inputs, *(s for s in interface.optional_inputs if s.name in feeds)]
    for name in feeds.keys() - {spec.name for spec in specs}:
        raise no_such("input", name, interface.inputs)
    for spec in specs:
        if spec.name not in feeds:
            raise InputError(f'input "{spec.name}" ({spec.dtype}, shape {spec.shape}) is missing')
    return specs


def checked_feeds(interface: Interface, feeds: object, drivers: Drivers) -> dict[str, Data]:
    named, result = by_name(interface.inputs, feeds), {}
    for spec in fed_specs(interface, named):
        result[spec.name] = _data("input", spec, named[spec.name], drivers)
        check_shape(spec, result[spec.name].shape)
    return result


def checked_destinations(interface: Interface, out: object, drivers: Drivers) -> dict[str, Data]:
    """Their shapes are checked by the run, which alone knows them."""
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict by output name, not {type(out).__name__}")
    specs, result = {spec.name: spec for spec in interface.outputs}, {}
    for name, x in out.items():
        if name not in specs:
            raise no_such("output", name, interface.outputs)
        data = result[name] = _data("output", specs[name], x, drivers)
        if not isinstance(data, Region) and not data.flags.writeable:
            raise InputError(f'output "{name}": the array is read-only')
        is_dense = data.is_dense if isinstance(data, Region) else data.flags.forc
        if not is_dense and not elements_are_apart(data.shape, data.strides, data.dtype.itemsize):
            raise InputError(f'output "{name}": its strides {data.strides} make elements overlap')
    return result


def apart_from(feeds: dict[str, Data], destinations: Mapping[str, Data]) -> dict[str, Data]:
    """The feeds, with copies of those that an output is to be written over.

    Two outputs may not share memory.
    """
    names, parts = [*destinations, *feeds], [*destinations.values(), *feeds.values()]
    covered = set()
    for first, second in overlapping(parts, len(destinations)):
        if second < len(destinations):
            both = f'"{names[first]}" and "{names[second]}"'
            raise InputError(f"outputs {both} would be written to the same memory")
        covered.add(names[second])
    return {name: _copied(feed) if name in covered else feed for name, feed in feeds.items()}


def _copied(data: Data) -> Data:
    return data.copied() if isinstance(data, Region) else data.copy()
