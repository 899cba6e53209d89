"""Checks what a caller passes to `run`. The session checks shapes, since it alone knows them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse.api.tensor import Tensor
from edgefuse.errors import InputError
from edgefuse.importers import TensorSpec, no_such
from edgefuse.runtime.overlap import overlapping
from edgefuse.runtime.region import Data, Region, elements_are_apart
from edgefuse.session.foreign import host_array, native_region
from edgefuse.session.session import Session
from edgefuse.source.interface import by_name, check_dtype, fed_specs


class Signature:
    """Turns a run's arguments into the arrays and regions that a session takes."""

    def __init__(self, session: Session) -> None:
        self.session, self._interface = session, session.interface
        self._names = [spec.name for spec in session.interface.inputs]
        self._name_set = set(self._names)
        self._outputs = {spec.name: (n, spec) for n, spec in enumerate(session.interface.outputs)}

    def feeds(self, feeds: Any) -> tuple[Sequence[TensorSpec], list[Data]]:
        """The inputs that are fed, in the file's order, and their data."""
        specs: Sequence[TensorSpec] = self._interface.inputs
        keys: Iterable[Any] = self._names
        if type(feeds) is list and len(feeds) == len(specs):
            keys = range(len(specs))
        elif type(feeds) is not dict or feeds.keys() != self._name_set:
            feeds = by_name(specs, feeds)
            if len(fed := fed_specs(self._interface, feeds)) > len(specs):
                specs, keys = fed, [spec.name for spec in fed]
        data: list[Data] = []
        for key in keys:
            x, spec = feeds[key], specs[len(data)]
            if type(x) is not np.ndarray:
                x = self._data("input", spec, x)
            if x.dtype is not spec.dtype:
                check_dtype("input", spec, x.dtype)
            data.append(x)
        return specs, data

    def memories(self, out: Any) -> dict[str, Data]:
        """What `out` gives, checked."""
        if type(out) is not dict and not isinstance(out, Mapping):
            raise InputError(f"out must be a dict by output name, not {type(out).__name__}")
        memories = {}
        for name, x in out.items():
            if name not in self._outputs:
                raise no_such("output", name, self._interface.outputs)
            spec = self._outputs[name][1]
            y = memories[name] = x if type(x) is np.ndarray else self._data("output", spec, x)
            if y.dtype is not spec.dtype:
                check_dtype("output", spec, y.dtype)
            if not (y.is_dense if type(y) is Region else y.flags.carray):  # type: ignore[union-attr]
                _check_writable(name, y)
        return memories

    def places(self, out: Mapping[str, Data], feeds: list[Data]) -> list[Data | None]:
        """For each output the memory that `out` gives it, or None, and then one more None.

        A feed that an output is to be written over is replaced by a copy.
        """
        places: list[Data | None] = [None] * (len(self._outputs) + 1)
        for name, y in out.items():
            places[self._outputs[name][0]] = y
        parts = list(out.values())
        for first, second in overlapping(parts + feeds, len(parts)):
            if second < len(parts):
                both = '"{}" and "{}"'.format(*map(list(out).__getitem__, (first, second)))
                raise InputError(f"outputs {both} would be written to the same memory")
            feed = feeds[second - len(parts)]
            feeds[second - len(parts)] = feed.copied() if isinstance(feed, Region) else feed.copy()
        return places

    def _data(self, kind: str, spec: TensorSpec, x: object) -> Data:
        data: Data | None
        try:
            if isinstance(x, Tensor):
                return x._for_run(kind == "output")
            if isinstance(x, np.generic) and kind == "input":
                return np.asarray(x)
            data = host_array(x)
            if data is None:
                data = native_region(x, self.session.devices.working, writing=kind == "output")
        except InputError as error:
            raise InputError(f'{kind} "{spec.name}": {error}') from error
        if data is None:
            raise InputError(
                f'{kind} "{spec.name}" must be an array of {spec.dtype}, a Tensor or a DLPack '
                f"object, not {type(x).__name__}"
            )
        return data


def _check_writable(name: str, y: Data) -> None:
    if not isinstance(y, Region) and not y.flags.writeable:
        raise InputError(f'output "{name}": the array is read-only')
    if not elements_are_apart(y.shape, y.strides, y.dtype.itemsize):
        raise InputError(f'output "{name}": its strides {y.strides} make elements overlap')
