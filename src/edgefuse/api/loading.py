"""`ef.load`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from edgefuse.api.arena import Arena
from edgefuse.api.backends import Backend, named_devices
from edgefuse.api.model import Model
from edgefuse.api.options import checked_options
from edgefuse.cache import open_store
from edgefuse.compiler.samples import Shapes, checked_shapes
from edgefuse.errors import InputError
from edgefuse.quotas import needing_memory, usable_cpus
from edgefuse.runtime.workspace import Pool
from edgefuse.session.arena import checked_arena
from edgefuse.session.devices import DeviceList, fastest, with_faults
from edgefuse.session.loader import Loader
from edgefuse.session.session import Session
from edgefuse.sketch.request import CustomOps, StateNames, request_for
from edgefuse.source.content import Source
from edgefuse.source.origin import Origin
from edgefuse.target import REFERENCE


def load(
    source: Source,
    backend: Backend = "auto",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    fast_math: bool = False,
    threads: int | None = None,
    fuse: bool = True,
    tune: bool = False,
    cache: bool | str | os.PathLike[str] = True,
    arena: Arena | None = None,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    custom_ops: CustomOps | None = None,
    state: StateNames | None = None,
) -> Model:
    """Opens a model and compiles it: for every size, unless its shapes are known.

    Args:
        source: A path, bytes, `hf://owner/repo/file`, or a Builder's graph.
        backend: "auto", a backend's name, "opencl:1", a Device, or a list in order of preference.
        shapes: Input shapes to build into the kernels. Others still run, after one more compile.
        precision: "fp16" stores tensors as halves; inputs and outputs keep their types.
        fast_math: Allows arithmetic that is faster and slightly less exact.
        threads: For `cpu`. By default, as many as affinity and the container's quota allow.
        fuse: False gives each node a kernel of its own.
        tune: Measures candidate kernels on the device, and keeps the fastest.
        cache: Whether to use the disk cache, or its folder.
        arena: Working memory that this model shares with others.
        signature: The TFLite signature to run, whose names are then used.
        outputs: The names of any tensors to return in place of the model's outputs.
        custom_ops: For operators that edgefuse lacks, functions of `ef.ops` or `ef.host_op`s.
        state: For some inputs, the output that feeds each in the next run. Both leave the model's
            inputs and outputs. "auto" pairs the tensors of a key-value cache.
    """
    recipe = Recipe(
        source, backend, shapes, precision, fast_math, threads, fuse, tune, cache, arena,
        signature, outputs, custom_ops, state,
    )  # fmt: skip
    return recipe.load()


@dataclass(frozen=True)
class Recipe:
    """The arguments of `load`. Pickles refer to this class, its fields and `load` by name."""

    source: Source
    backend: Backend = "auto"
    shapes: Mapping[str, Sequence[int]] | None = None
    precision: Literal["fp32", "fp16"] = "fp32"
    fast_math: bool = False
    threads: int | None = None
    fuse: bool = True
    tune: bool = False
    cache: bool | str | os.PathLike[str] = True
    arena: Arena | None = None
    signature: str | None = None
    outputs: Sequence[str] | None = None
    custom_ops: CustomOps | None = None
    state: StateNames | None = None
    state_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """As in `Request`. Only the drop-ins give it."""

    def load(self) -> Model:
        model = self.open()
        model._session.prepare()
        return model

    @needing_memory("open the model")
    def open(self) -> Model:
        """The model, with nothing compiled yet."""
        options = checked_options(
            self.precision, self.fast_math, self.fuse, self.threads, usable_cpus()
        )
        request = request_for(self.signature, self.outputs, self.custom_ops, self.state)
        origin = Origin(self.source, replace(request, state_shapes=self.state_shapes))
        least = 1 if self.threads is None else options.threads
        store = open_store(self.cache)
        loader = Loader(origin, options, store, tune=bool(self.tune), least_threads=least)
        shapes = checked_shapes(loader.interface, self.shapes or {})
        devices = self._devices(loader, shapes)
        if any(driver.target == REFERENCE for driver in devices.drivers):
            origin.hold()
        reload = replace(self, source=b"", arena=None)._for_another_process
        return Model(Session(loader, devices, shapes, self._pool(devices)), reload)

    def _devices(self, loader: Loader, shapes: Shapes) -> DeviceList:
        store = loader.cache.store
        if self.backend != "auto":
            return with_faults(named_devices(self.backend), store)
        if self.arena is None:
            return fastest(loader.options.threads, lambda: loader.workload(shapes), store)
        driver = checked_arena(self.arena)._driver
        note = f"auto chose {driver.target.label}: the arena is there."
        return with_faults(DeviceList((driver,), (note,)), store)

    def _pool(self, devices: DeviceList) -> Pool | None:
        if self.arena is None:
            return None
        arena = checked_arena(self.arena)
        if arena._driver not in devices.drivers:
            raise InputError(
                f"the arena is on {arena._driver.target.label}, and the model runs on "
                f"{devices.drivers[0].target.label}"
            )
        return arena._pool

    def _for_another_process(self, origin: Origin) -> Callable[[], Model]:
        return replace(self, source=origin.portable()).load
