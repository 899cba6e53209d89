"""One run of a variant: its stages in order, and the tensors that pass between them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.api.feeds import Data
from edgefuse.api.state import State
from edgefuse.api.variant import Instance, is_remote, passes
from edgefuse.compiler.schedule import Compute, HostCall, Read
from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.runtime.driver import Argument
from edgefuse.runtime.executable import Executable
from edgefuse.runtime.quotas import free_memory, refuse_if_over
from edgefuse.runtime.region import Region
from edgefuse.runtime.workspace import Workspace, Workspaces

Timings = dict[tuple[int, int], float]
"""Seconds, by stage and group."""


class GuardError(Exception):
    """Sizes read from the data do not fit this variant."""

    def __init__(self, seen: dict[str, int]) -> None:
        self.seen = seen


def on_host(data: Data) -> Array:
    if not isinstance(data, Region):
        return data
    return data.read() if data.array is None else data.array


def _copy(source: Data, target: Data) -> None:
    if isinstance(source, Region) and isinstance(target, Region):
        source.copy_to(target)
    elif isinstance(target, Region):
        target.write(on_host(source))
    elif isinstance(source, Region):
        source.read(target)
    else:
        target[...] = source


class Execution:
    def __init__(
        self, instance: Instance, workspaces: Workspaces, timings: Timings | None = None
    ) -> None:
        self._variant, self._schedule = instance.variant, instance.variant.schedule
        self._workspaces, self._timings = workspaces, timings
        self.sizes = dict(instance.sizes)
        """It gains those that are read from the data."""
        self._slots: list[Any] = [slot.data for slot in self._schedule.slots]
        self._hosted: dict[int, Array] = {}
        """The host's copies of slots that are on a device: each crosses once."""
        self._uploaded: dict[tuple[Workspace, int], Region] = {}
        self._wanted: dict[int, Data] = {}
        """Where a slot will have to be in the end."""
        self._fresh: set[int] = set()
        """The slots whose arrays were made for this run, and can be given away."""

    def run(
        self, feeds: Sequence[Data], out: Mapping[str, Data], state: State
    ) -> tuple[dict[str, Any], dict[str, Data]]:
        """The outputs, and the variables' next values."""
        schedule, slots, names = self._schedule, self._slots, self._variant.names
        slots[: len(feeds)] = feeds
        ends = [(n, out.get(name)) for name, n in zip(names, schedule.outputs, strict=True)]
        variables = []
        for before, after in schedule.variables:
            slot, writer = schedule.slots[before], self._variant.writers.get(after)
            assert slot.data is not None
            slots[before] = state.read(slot.name, slot.data)
            if after != before:
                variables.append(slot.name)
                spare = None
                if writer and is_remote(writer):
                    spare = state.spare(slot.name, slot.data, writer)
                ends.append((after, spare))
        self._wanted = {n: place for n, place in ends if place is not None}
        try:
            self._run_stages()
            for name, (n, place) in zip(names, ends, strict=False):
                if place is not None and place.shape != slots[n].shape:
                    raise InputError(
                        f'output "{name}" has shape {slots[n].shape}, and the memory given for it '
                        f"has shape {place.shape}"
                    )
            results = [self._deliver(n, place) for n, place in ends]
        except MemoryError as error:
            raise DeviceError(f"the host has too little memory: {error}") from error
        following = dict(zip(variables, results[len(names) :], strict=True))
        return dict(zip(names, results, strict=False)), following

    def _run_stages(self) -> None:
        schedule = self._schedule
        seen: dict[str, int] = {}
        for position, stage in enumerate(schedule.stages):
            if position in self._variant.executables:
                assert isinstance(stage, Compute)
                self._launch(position, stage, self._variant.executables[position])
                continue
            start = time.perf_counter()
            if isinstance(stage, Compute):
                self._interpret(stage)
            else:
                found = self._call(stage)
                seen.update(found)
                if not passes(stage.then, found, self.sizes):
                    raise GuardError(seen)
            if self._timings is not None:
                self._timings[position, 0] = time.perf_counter() - start
        if schedule.status is not None and (code := int(self._host(schedule.status))):
            raise InputError(schedule.messages[code - 1])

    def _host(self, n: int) -> Array:
        if n not in self._hosted:
            self._hosted[n] = on_host(self._slots[n])
        return self._hosted[n]

    def _dense(self, n: int) -> Array:
        """Any copy lives as long as the run, because a driver may know only its address."""
        flags = self._host(n).flags
        if not (flags.c_contiguous and flags.aligned):
            self._hosted[n] = np.array(self._hosted[n], order="C")
        return self._hosted[n]

    def _deliver(self, n: int, place: Data | None) -> Data:
        data = self._slots[n]
        if place is not None:
            if data is not place:
                _copy(data, place)
            return place
        if n in self._fresh:
            self._fresh.remove(n)
            return self._host(n)
        return data.read() if isinstance(data, Region) else np.array(data, order="C")

    def _interpret(self, stage: Compute) -> None:
        from edgefuse.graph import Graph
        from edgefuse.graph.primitives import View
        from edgefuse.reference import run_graph

        graph = stage.work
        assert isinstance(graph, Graph)
        self._workspaces.require_memory()
        stored = [y for node in graph.nodes if not isinstance(node.op, View) for y in node.outputs]
        largest = max(E.hint(y.nbytes) for y in (*stored, *graph.outputs))
        refuse_if_over(largest, free_memory, "a tensor of the model", "the host")
        results = run_graph(graph, [self._dense(n) for n in stage.inputs])
        for n, result in zip(stage.outputs, results, strict=True):
            self._slots[n] = result

    def _call(self, stage: HostCall | Read) -> dict[str, int]:
        if isinstance(stage, Read):
            return dict(zip(stage.keys, self._host(stage.slot).ravel().tolist(), strict=True))
        found: dict[str, int] = {}
        results = stage.function(*map(self._host, stage.inputs))
        for n, keys, result in zip(stage.outputs, stage.keys, results, strict=True):
            self._slots[n] = result
            found.update((key, size) for key, size in zip(keys, result.shape, strict=True) if key)
        return found

    def _launch(self, position: int, stage: Compute, executable: Executable) -> None:
        workspace = self._workspaces.on(executable.driver)
        replay, groups = workspace.recording(executable, executable.key(self.sizes))
        arguments = [self._input(n, workspace) for n in stage.inputs]
        arguments += [self._output(n, workspace) for n in stage.outputs]
        if self._timings is None:
            replay.run(arguments)
            return
        for group, seconds in zip(groups, replay.profile(arguments), strict=True):
            self._timings[position, group] = self._timings.get((position, group), 0) + seconds

    def _input(self, n: int, workspace: Workspace) -> Argument:
        data, driver = self._slots[n], workspace.driver
        is_here = isinstance(data, Region) and data.sharing is workspace.sharing
        if is_here and data.suits_kernels:
            return data.address  # type: ignore[no-any-return]
        if not is_here and not is_remote(driver):
            return self._dense(n)
        if not is_here and self._variant.readers[driver, n] == 1:
            return workspace.imported(n, self._dense(n))
        if (workspace, n) not in self._uploaded:
            self._uploaded[workspace, n] = workspace.side(n, data.shape, data.dtype)
            _copy(data if is_here else self._host(n), self._uploaded[workspace, n])
        return self._uploaded[workspace, n].address

    def _output(self, n: int, workspace: Workspace) -> Argument:
        slot, driver, wanted = self._schedule.slots[n], workspace.driver, self._wanted.get(n)
        shape = tuple([E.evaluate_size(size, self.sizes) for size in slot.shape])
        if wanted is not None and wanted.shape != shape:
            wanted = None
        is_here = isinstance(wanted, Region) and wanted.sharing is workspace.sharing
        if isinstance(wanted, Region) and is_here and wanted.suits_kernels:
            self._slots[n] = wanted
            return wanted.address
        if is_here or (is_remote(driver) and self._stays(n, workspace)):
            side = self._slots[n] = workspace.side(n, shape, slot.dtype.numpy)
            return side.address
        array = wanted.array if isinstance(wanted, Region) else wanted
        if array is not None and array.flags.carray:
            self._slots[n] = wanted
            return workspace.imported(n, array) if is_remote(driver) else array
        array = self._slots[n] = np.empty(shape, slot.dtype.numpy)
        self._fresh.add(n)
        return array

    def _stays(self, n: int, workspace: Workspace) -> bool:
        """Whether a GPU's result is best left in the GPU's memory."""
        variant = self._variant
        return (workspace.driver, n) in variant.readers or (
            n in variant.passed_on and workspace.sharing.is_unified
        )
