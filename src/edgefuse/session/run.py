"""One run of a module: its stages in order, and the tensors that pass between them.

Every run takes this path, whatever its arguments. In each function the usual case comes first,
since a small model's run is only a few microseconds of Python.
"""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Any

import numpy as np

from edgefuse.compiler.schedule import HostCall, Read
from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.runtime.dma_buf import DmaBuf
from edgefuse.runtime.driver import Argument, Idle, Replay
from edgefuse.runtime.region import Data, Region
from edgefuse.runtime.workspace import Workspace, Workspaces
from edgefuse.session.loaded import LoadedModule, LoadedStage
from edgefuse.session.sizes import Shape, Sized
from edgefuse.session.state import State

Timings = dict[tuple[int, int], float]
"""Seconds, by stage and group."""
_DENSE_AND_ALIGNED = 0x101
"""In `flags.num`."""


class GuardError(Exception):
    """Sizes read from the data do not fit this module."""

    def __init__(self, seen: dict[str, int]) -> None:
        self.seen = seen


def on_host(data: Data) -> Array:
    if not isinstance(data, Region):
        return data
    return data.read() if data.array is None or data.dma_buf else data.array


def _copy(source: Data, target: Data) -> None:
    if isinstance(source, Region) and isinstance(target, Region):
        source.copy_to(target)
    elif isinstance(target, Region):
        target.write(on_host(source))
    elif isinstance(source, Region):
        source.read(target)
    else:
        target[...] = source


class Run:
    __slots__ = ("_copies", "_dma_bufs", "_loaded", "_places", "_slots", "_state")

    def __init__(
        self, loaded: LoadedModule, slots: list[Any], places: list[Any], state: State
    ) -> None:
        """`slots` holds the inputs, constants and variables. `places` has, for each result, the
        memory that it must end up in, or None."""
        self._loaded, self._slots, self._places, self._state = loaded, slots, places, state
        self._copies: dict[tuple[Workspace | None, int], Any] = {}
        """Of slots, on the host (None) or in a workspace: each crosses once. A copy lives as long
        as the run, because a driver may know only its address."""
        self._dma_bufs: tuple[tuple[DmaBuf, bool], ...] = ()
        """Those that the processor is about to read, or with True to write, in place."""

    def execute(
        self, sized: Sized, workspaces: Workspaces, timings: Timings | None, idle: Idle | None
    ) -> tuple[dict[Any, Data], Sized]:
        """The results, by `LoadedModule.results`' keys, and the last segment."""
        loaded, slots = self._loaded, self._slots
        try:
            if workspaces.refusal:
                workspaces.require_memory()
            while True:
                for position, symbols, shapes in sized.stages:
                    stage = loaded.stages[position]
                    workspace = workspaces.on(stage.executable.driver)
                    replay, arguments = workspace.replay(stage.executable, symbols), []
                    for n in stage.inputs:
                        arguments.append(self._input(n, workspace))
                    if stage.updated or stage.assigned:
                        self._add_variables(stage, shapes, workspace, arguments)
                    for k, n, dtype, result in stage.outputs:
                        made = self._output(n, shapes[k], dtype, result, workspace, symbols)
                        arguments.append(made)
                    if timings is not None or self._dma_bufs:
                        self._launch(position, replay, arguments, timings)
                    elif idle is None or position != loaded.last_queued:
                        replay.run(arguments)
                    else:
                        replay.run_beside(arguments, idle)
                if sized.end is None:
                    break
                sized = self._host_step(sized, timings)
            status = loaded.schedule.status
            if status is not None and (code := int(self._host(status))):
                raise InputError(loaded.schedule.messages[code - 1])
            results = {}
            for k, key, n, is_own in loaded.results:
                y, place = slots[n], self._places[k]
                is_ready = y is place or (is_own and place is None and type(y) is np.ndarray)
                results[key] = y if is_ready else self._deliver(k, y, place)
        except MemoryError as error:
            raise DeviceError(f"the host has too little memory: {error}") from error
        return results, sized

    def _add_variables(
        self,
        stage: LoadedStage,
        shapes: list[Shape],
        workspace: Workspace,
        arguments: list[Argument],
    ) -> None:
        """Finds memory for their next values."""
        slots, sharing = self._slots, workspace.sharing
        for k, name, dtype, result in stage.assigned:
            self._places[result] = self._state.spare(name, shapes[k], dtype, sharing)
        for alike in stage.updated:
            arguments += self._state.in_place(alike, slots, shapes[alike.shape], sharing)
        for k, n, own in stage.checked:  # Afterwards it would be too late to fail.
            if self._places[k] is not None and (own is not None or slots[n] is not None):
                self._check_place(k, slots[n].shape if own is None else shapes[own])

    def _launch(
        self, position: int, replay: Replay, arguments: list[Argument], timings: Timings | None
    ) -> None:
        dma_bufs, self._dma_bufs = self._dma_bufs, ()
        with ExitStack() as stack:
            for dma_buf, writing in dma_bufs:
                stack.enter_context(dma_buf.used(writing))
            if timings is None:
                replay.run(arguments)
                return
            groups = self._loaded.stages[position].executable.groups
            for group, seconds in zip(groups, replay.profile(arguments), strict=True):
                timings[position, group] = timings.get((position, group), 0) + seconds

    def _input(self, n: int, workspace: Workspace) -> Argument:
        data, driver = self._slots[n], workspace.driver
        is_here = type(data) is Region and data.space is workspace.sharing
        if is_here and data.suits_kernels:
            if data.dma_buf and driver.kind == "cpu":
                self._dma_bufs += ((data.dma_buf, False),)
            return data.address  # type: ignore[no-any-return]
        if driver.is_host:
            array = data if type(data) is np.ndarray else self._host(n)
            is_dense = array.flags.num & _DENSE_AND_ALIGNED == _DENSE_AND_ALIGNED
            return array if is_dense else self._dense(n)
        if not is_here and self._loaded.readers[driver, n] == 1:
            return workspace.imported(n, self._dense(n))
        if (workspace, n) not in self._copies:
            self._copies[workspace, n] = workspace.boundary(n, data.shape, data.dtype)
            _copy(data if is_here else self._host(n), self._copies[workspace, n])
        return self._copies[workspace, n].address  # type: ignore[no-any-return]

    def _output(
        self,
        n: int,
        shape: Shape,
        dtype: np.dtype[Any],
        result: int,
        workspace: Workspace,
        symbols: tuple[int, ...],
    ) -> Argument:
        place, is_host = self._places[result], workspace.driver.is_host
        if place is not None and place.shape != shape:
            place = None  # Delivering it fails, once the run has shown that nothing else is wrong.
        is_here = type(place) is Region and place.space is workspace.sharing
        if is_here and place.suits_kernels and place.address.memory.is_writable:
            if place.dma_buf and workspace.driver.kind == "cpu":
                self._dma_bufs += ((place.dma_buf, True),)
            self._slots[n] = place
            return place.address  # type: ignore[no-any-return]
        if not is_host and (is_here or self._stays(n, workspace)):
            boundary = self._slots[n] = workspace.boundary(n, shape, dtype)
            return boundary.address
        if place is not None and not (type(place) is Region and place.dma_buf):
            array = place.array if type(place) is Region else place
            if array is not None and array.flags.carray:
                self._slots[n] = place
                return array if is_host else workspace.imported(n, array, writing=True)
        if symbols and is_host:
            fresh = self._slots[n] = workspace.results.empty(n, shape, dtype)
        else:
            fresh = self._slots[n] = np.empty(shape, dtype)
        return fresh

    def _stays(self, n: int, workspace: Workspace) -> bool:
        """Whether a GPU's result is best left in the GPU's memory."""
        loaded = self._loaded
        return (workspace.driver, n) in loaded.readers or (
            n in loaded.passed_on and workspace.sharing.is_unified
        )

    def _host(self, n: int) -> Array:
        if type(self._slots[n]) is not Region:
            return self._slots[n]  # type: ignore[no-any-return]
        if (None, n) not in self._copies:
            self._copies[None, n] = on_host(self._slots[n])
        return self._copies[None, n]  # type: ignore[no-any-return]

    def _dense(self, n: int) -> Array:
        array: Array = self._copies[None, n] if (None, n) in self._copies else self._host(n)
        if array.flags.num & _DENSE_AND_ALIGNED != _DENSE_AND_ALIGNED:
            array = self._copies[None, n] = np.array(array, order="C")
        return array

    def _host_step(self, sized: Sized, timings: Timings | None) -> Sized:
        assert sized.end is not None
        loaded, start = self._loaded, time.perf_counter()
        step = loaded.schedule.stages[sized.end]
        if isinstance(step, Read):
            found = self._host(step.slot).ravel().tolist()
        else:
            assert isinstance(step, HostCall)
            found, results = [], step.function(*map(self._host, step.inputs))
            for n, keys, result in zip(step.outputs, step.keys, results, strict=True):
                self._slots[n] = result
                found += [size for key, size in zip(keys, result.shape, strict=True) if key]
        if timings is not None:
            timings[sized.end, 0] = time.perf_counter() - start
        following = loaded.sizes.following(sized, found)
        if following is None:
            raise GuardError(loaded.sizes.seen(sized, found))
        return following

    def _deliver(self, number: int, y: Data, place: Data | None) -> Data:
        if place is None:
            return y.read() if isinstance(y, Region) else np.array(y, order="C")
        self._check_place(number, y.shape)
        _copy(y, place)
        return place

    def _check_place(self, number: int, shape: Shape) -> None:
        if self._places[number].shape != shape:
            raise InputError(
                f'output "{self._loaded.names[number]}" has shape {shape}, and the memory given '
                f"for it has shape {self._places[number].shape}"
            )
