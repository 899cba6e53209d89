"""Gets a module onto a model's devices: from the cache, or else from the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from edgefuse import progress
from edgefuse.cache import Store
from edgefuse.cache.code import Builds, support_code
from edgefuse.cache.models import ModelCache, SavedModule, without_weights
from edgefuse.compiler.first_state import FirstShapes, first_shapes
from edgefuse.compiler.garbage import paused_collector
from edgefuse.compiler.module import Module
from edgefuse.compiler.samples import Shapes, shapes_of
from edgefuse.compiler.schedule import Sample
from edgefuse.errors import DeviceError, InputError, NeedsDataError
from edgefuse.options import Options
from edgefuse.program import Workload
from edgefuse.quotas import needing_memory, return_freed_memory
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable
from edgefuse.runtime.sharing import sharing_of
from edgefuse.session.loaded import LoadedModule
from edgefuse.session.sizes import SizeSolver
from edgefuse.session.weights import UploadedWeights
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin
from edgefuse.target import NAMED, REFERENCE, Target, runnable_on

_WORTH_COLLECTING = 1 << 23
"""Bytes of model above which the graph's cycles are collected at once: they hold weights."""


@dataclass(frozen=True)
class Need:
    """Which module is wanted. With no sample, it is the general one, which needs none."""

    sample: Sample | None = None
    fixed: bool = False
    """Whether the sample's shapes are built in."""

    @property
    def key(self) -> object:
        if self.sample is None:
            return "general"
        return list(shapes_of(self.sample).items()) if self.fixed else "special"


def cache_parts(targets: Sequence[Target], options: Options, tune: bool, need: Need) -> object:
    """What a module is saved under. Code for a named target serves any number of cores."""
    if targets[0] in NAMED.values():
        options = replace(options, threads=0)
    return list(targets), options, tune, need.key


class Loader:
    def __init__(
        self,
        origin: Origin,
        options: Options,
        store: Store | None = None,
        *,
        tune: bool = False,
        least_threads: int = 1,
    ) -> None:
        """Code for a named target is not used if it has fewer than `least_threads`."""
        self.origin, self.options, self.cache = origin, options, ModelCache(store, origin)
        self.interface: Interface = self.cache.interface()
        self._tune, self._least_threads = tune, least_threads
        self._weights = UploadedWeights()

    def workload(self, shapes: Shapes) -> Workload:
        def estimate() -> Workload:
            from edgefuse.compiler import workload

            return workload.estimate(self.origin, self.interface, shapes)

        return self.cache.remembered("programs", shapes, estimate)

    def first_shapes(self) -> FirstShapes:
        """For a model that has no general module at hand."""

        def traced() -> FirstShapes:
            from edgefuse.compiler.tracing import trace_general

            try:
                return first_shapes(trace_general(self.origin.open()))
            except NeedsDataError as error:
                raise InputError(
                    "the first shape of the state is not in the file, and the model's graph "
                    "depends on its inputs. Give it with shapes="
                ) from error

        return self.cache.remembered("programs", "first shapes", traced)

    def load(self, need: Need, drivers: Sequence[Driver]) -> LoadedModule:
        with progress.shown(), needing_memory("compile the model"), paused_collector():
            loaded = self._load(need, drivers)
            if self.origin.let_go() and self.origin.nbytes > _WORTH_COLLECTING:
                return_freed_memory()
        return loaded

    def compile_ahead(self, need: Need, target: Target) -> Module:
        """The module for a device that need not be here. It goes into the cache, and so does its
        machine code if that takes no driver."""
        from edgefuse.runtime.cpu import CpuDriver
        from edgefuse.session.building import compile_and_build

        store, builds = self.cache.store, None
        with progress.shown(), needing_memory("compile the model"), ExitStack() as stack:
            if store and target.triple:
                builds = stack.enter_context(closing(Builds(CpuDriver(target), store)))
                support_code(store, target.triple)
            key, saved = [(None, None), *self._saved(need, [target])][-1]
            is_usable = saved is not None and saved.threads == self.options.threads
            if saved and is_usable and (schedule := self.cache.restore(saved, lambda _: None)):
                module = Module(schedule, (target,), self.options, self.interface)
            else:
                module = compile_and_build(
                    self.origin, {target: builds}, self.options, need.sample, fixed=need.fixed
                )
                if key is not None:
                    self.cache.save(key, module)
            if builds:
                builds.binaries(module.codes(0))
        return replace(module, notes=self.cache.notes)

    def _load(self, need: Need, drivers: Sequence[Driver]) -> LoadedModule:
        targets = [driver.target for driver in drivers]
        if REFERENCE in targets:  # Its programs are graphs, which the cache cannot hold.
            return self._compile(need, drivers, None)
        key = None
        for wanted in (targets, *([NAMED[name]] for name in runnable_on(targets[0]))):
            for slot, saved in self._saved(need, wanted):
                key = slot if wanted is targets else key
                if saved and (loaded := self._restore(saved, wanted, drivers)):
                    return loaded
        return self._compile(need, drivers, key)

    def _saved(
        self, need: Need, targets: Sequence[Target]
    ) -> Iterator[tuple[str, SavedModule | None]]:
        """Keys, up to the first that is free or whose module holds for the sample."""
        parts = cache_parts(targets, self.options, self._tune, need)
        for key, saved in self.cache.modules(parts):
            if saved is None or self._holds(saved, need.sample):
                yield key, saved
                return
            yield key, None

    def _holds(self, saved: SavedModule, sample: Sample | None) -> bool:
        if sample is None:
            return True
        self._load_support(saved.schedule.has_symbols)
        solver, shapes = SizeSolver(saved.schedule), shapes_of(sample)
        first = solver.first(tuple(shapes), list(shapes.values()))
        return solver.furthest(first, sample.seen) is not None

    def _restore(
        self, saved: SavedModule, targets: Sequence[Target], drivers: Sequence[Driver]
    ) -> LoadedModule | None:
        """None if it has too few threads, a part is gone, or the driver refuses it."""
        if saved.threads < self._least_threads and not targets[0].has_work_groups:
            return None
        schedule = self.cache.restore(saved, self._weights.on_host)
        if schedule is None:
            return None
        options, drivers = replace(self.options, threads=saved.threads), drivers[: len(targets)]
        module = Module(schedule, tuple(targets), options, self.interface)
        if targets[0] != drivers[0].target:
            module = replace(module, notes=(_borrowed(targets[0], options),))
        with suppress(DeviceError), ExitStack() as stack:
            return self._place(module, drivers, self._builds(stack, drivers, targets))
        return None

    def _compile(self, need: Need, drivers: Sequence[Driver], key: str | None) -> LoadedModule:
        """Compiles, with smaller work-groups each time that the driver finds them too large."""
        from edgefuse.runtime.queued import GroupSizeError
        from edgefuse.session.building import compile_and_build

        targets = [driver.target for driver in drivers]
        choices = self._tuned(need, drivers) if self._tune else None
        while True:
            with ExitStack() as stack:
                builds = self._builds(stack, drivers, targets)
                module = compile_and_build(
                    self.origin,
                    dict(zip(targets, builds, strict=True)),
                    self.options,
                    need.sample,
                    fixed=need.fixed,
                    choices=choices,
                    known=self._weights.on_host,
                )
                try:
                    loaded = self._place(module, drivers, builds)
                except GroupSizeError as error:
                    targets[0] = error.fit(targets[0])
                    continue
            if key is not None:
                self.cache.save(key, module)
            return loaded

    def _tuned(self, need: Need, drivers: Sequence[Driver]) -> dict[int, tuple[int, ...]]:
        from edgefuse.tuner import tune_model

        parts = (
            self.options,
            [x.target for x in drivers],
            need.key,
            need.sample and need.sample.types,
        )
        file, sample = self.origin.open, need.sample
        return self.cache.remembered(
            "tuning", parts, lambda: tune_model(file(), drivers, self.options, sample, need.fixed)
        )

    def _builds(
        self, stack: ExitStack, drivers: Sequence[Driver], targets: Sequence[Target]
    ) -> list[Builds]:
        stores = [None if target == REFERENCE else self.cache.store for target in targets]
        return [
            stack.enter_context(closing(Builds(driver.compiler_for(target), store)))
            for driver, target, store in zip(drivers, targets, stores, strict=True)
        ]

    def _load_support(self, is_needed: bool) -> None:
        if is_needed:
            from edgefuse.native.support import library

            library(partial(support_code, self.cache.store))

    def _place(
        self, module: Module, drivers: Sequence[Driver], builds: Sequence[Builds]
    ) -> LoadedModule:
        self._load_support(module.schedule.has_symbols or any(x.target.triple for x in drivers))
        kernels: list[Callable[..., Any]] = []
        for device, driver in enumerate(drivers):
            self._check_room(module, device, driver)
            codes = module.codes(device)
            try:
                found = driver.load(builds[device].binaries(codes), codes)
            except DeviceError:
                if not builds[device].used_the_cache:
                    raise
                found = driver.load(builds[device].binaries(codes, anew=True), codes)
            kernels.append(dict(zip(codes, found, strict=True)).__getitem__)
        executables, threads = {}, min(self.options.threads, module.options.threads)
        for position, stage, program in module.programs():
            driver, own = drivers[stage.device], list(map(kernels[stage.device], program.codes))
            constants = {
                n: self._weights.upload(driver, program.digests[n], data)
                for n, data in program.constants.items()
            }
            executables[position] = Executable(program, driver, own, constants, threads)
        module = replace(module, schedule=without_weights(module.schedule))
        return LoadedModule(module, drivers, executables)

    def _check_room(self, module: Module, device: int, driver: Driver) -> None:
        lengths = {
            program.digests[n]: data.nbytes
            for _, stage, program in module.programs()
            for n, data in program.constants.items()
            if stage.device == device and not self._weights.has(driver, program.digests[n])
        }
        if not driver.is_host:
            sharing_of(driver).check_room(sum(lengths.values()), "the model's weights")


def _borrowed(target: Target, options: Options) -> str:
    threads = f", with up to {options.threads} threads" * (not target.has_work_groups)
    return f'The cache held kernels for "{target.name}"{threads}, and this device runs those.'
