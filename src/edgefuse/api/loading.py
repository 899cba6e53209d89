"""`ef.load`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

from edgefuse.api.arena import Arena, checked_arena
from edgefuse.api.backends import Backend, Lineup, Workload, choose, label
from edgefuse.api.compilation import Compilation
from edgefuse.api.engine import Engine
from edgefuse.api.model import Model
from edgefuse.api.samples import Shapes, checked_shapes, sample_for, shapes_are_known, shapes_of
from edgefuse.api.source import Interface, Origin, Source
from edgefuse.api.variant import Instance, sizes_for
from edgefuse.cache import open_store
from edgefuse.errors import InputError, NeedsDataError
from edgefuse.importers import Request
from edgefuse.options import Options
from edgefuse.runtime.quotas import MAX_THREADS, needing_memory, usable_cpus
from edgefuse.runtime.workspace import Pool

CustomOps = Mapping[str, Callable[..., Any]]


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
) -> Model:
    """Opens a model and, if its shapes are known, compiles it.

    Args:
        source: A path, bytes, `hf://owner/repo/file`, or a Builder's graph.
        backend: "auto", a backend's name, "opencl:1", a Device, or a list in order of preference.
        shapes: Input shapes to compile for now. Others still run.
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
    """
    recipe = Recipe(
        source, backend, shapes, precision, fast_math, threads, fuse, tune, cache, arena,
        signature, outputs, custom_ops,
    )  # fmt: skip
    return recipe.load()


def request_for(
    signature: str | None, outputs: Sequence[str] | None, custom_ops: CustomOps | None
) -> Request:
    if signature is not None and not isinstance(signature, str):
        raise InputError(f"signature must be a name, not {signature!r}")
    if outputs is not None and not (
        isinstance(outputs, list | tuple) and outputs and all(isinstance(n, str) for n in outputs)
    ):
        raise InputError(f"outputs must be a list of tensor names, not {outputs!r}")
    custom_ops = custom_ops or {}
    if not (isinstance(custom_ops, Mapping) and all(map(callable, custom_ops.values()))):
        raise InputError("custom_ops must be a dict from operator names to functions")
    if custom_ops:
        from edgefuse.api.custom import call_custom

        custom_ops = {name: partial(call_custom, each) for name, each in custom_ops.items()}
    names = None if outputs is None else tuple(dict.fromkeys(outputs))
    return Request(signature=signature, outputs=names, custom_ops=custom_ops)


def _estimate(origin: Origin, interface: Interface, shapes: Shapes) -> Workload:
    from edgefuse.api.workload import estimate

    return estimate(origin, interface, shapes)


@dataclass(frozen=True)
class Recipe:
    """The arguments of `load`."""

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

    def load(self) -> Model:
        model = self.open()
        engine, interface = model._engine, model._engine.interface
        if model._shapes or shapes_are_known(interface):
            sample = sample_for(interface, {**interface.stored_shapes, **model._shapes})
            shapes = shapes_of(sample)
            with suppress(NeedsDataError):
                variant = engine.instance(shapes, {}, lambda: sample).variant
                sizes = sizes_for(variant.schedule, shapes, variant.observed)
                model._latest = None if sizes is None else Instance(variant, sizes)
        return model

    @needing_memory("open the model")
    def open(self) -> Model:
        """The model, with nothing compiled yet."""
        options = self._options()
        origin = Origin(self.source, request_for(self.signature, self.outputs, self.custom_ops))
        compilation = Compilation(origin, options, open_store(self.cache), bool(self.tune))
        interface = compilation.saved.interface()
        shapes = checked_shapes(interface, self.shapes or {})
        if self.arena is not None and self.backend == "auto":
            driver = checked_arena(self.arena).device._driver
            lineup = Lineup((driver,), (f"auto chose {label(driver)}: the arena is there.",))
        else:
            measure = partial(_estimate, origin, interface, shapes)
            workload = partial(compilation.saved.remembered, "programs", shapes, measure)
            lineup = choose(self.backend, options.threads, workload)
        if None in lineup.drivers:
            origin.hold()
        model = Model(Engine(origin, interface, lineup, compilation, self._pool(lineup)))
        model._shapes = shapes
        model._reload = replace(self, source=b"", arena=None)._for_another_process
        return model

    def _options(self) -> Options:
        threads = min(usable_cpus(), MAX_THREADS) if self.threads is None else self.threads
        if not (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS):
            raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
        if self.precision not in ("fp32", "fp16"):
            raise InputError(f'precision must be "fp32" or "fp16", not {self.precision!r}')
        return Options(
            precision=self.precision,
            fast_math=bool(self.fast_math),
            fuse=bool(self.fuse),
            threads=int(threads),
        )

    def _pool(self, lineup: Lineup) -> Pool | None:
        if self.arena is None:
            return None
        arena = checked_arena(self.arena)
        if arena.device._driver not in lineup.drivers:
            raise InputError(
                f"the arena is on {label(arena.device._driver)}, and the model runs on "
                f"{label(lineup.drivers[0])}"
            )
        return arena._pool

    def _for_another_process(self, origin: Origin) -> Callable[[], Model]:
        return replace(self, source=origin.portable()).load
