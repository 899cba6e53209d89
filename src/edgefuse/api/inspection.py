"""What the command line and the drop-ins need of a Model, beyond the public API."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgefuse import expr as E
from edgefuse.api.device import Device
from edgefuse.api.model import Feeds, Model
from edgefuse.api.tensor import Tensor
from edgefuse.cache import open_store
from edgefuse.compiler.plan import PlannedKernel, stage_kernels
from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.importers import ModelFile, TensorSpec
from edgefuse.runtime import discovery
from edgefuse.runtime.region import Region
from edgefuse.session.health import Outcome, check
from edgefuse.session.run import Timings
from edgefuse.session.state import Held, State
from edgefuse.source.interface import shape_fits


@dataclass(frozen=True)
class KernelProfile:
    kernel: PlannedKernel
    seconds: float
    flops: int
    traffic: int
    """Bytes that it must read and write."""
    arithmetic: str
    """As in `GroupRecord`."""


def profile(model: Model, feeds: Feeds) -> list[KernelProfile]:
    """One timed run, which leaves the state alone: an entry for each of `model.plan.kernels`.

    The reference backend is timed as a whole, and that time goes to its first kernel.
    """
    return profiled_run(model, feeds, None)[1]


def profiled_run(
    model: Model, feeds: Feeds, out: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[KernelProfile]]:
    """What `run` returns, and the profile of that run."""
    timings: Timings = {}
    signature = model._open()
    specs, data = signature.feeds(feeds)
    places = None if out is None else signature.places(signature.memories(out), data)
    state = State(model._state.arrays())
    outputs, loaded, last = model._session.run(specs, data, places, state, timings)
    model._latest, sizes, result = (loaded, last), loaded.sizes.symbols(last), []
    for position, stage in enumerate(loaded.schedule.stages):
        executable = loaded.stages[position].executable if position in loaded.stages else None
        for n, kernel in enumerate(stage_kernels(stage, loaded.module.targets)):
            group = executable.program.groups[n] if executable else None
            counts = (group.flops, group.traffic) if group else (0, 0)
            flops, traffic = (E.evaluate_size(count, sizes) for count in counts)
            seconds = timings.get((position, n), 0.0)
            arithmetic = group.arithmetic if group else "float"
            result.append(KernelProfile(kernel, seconds, flops, traffic, arithmetic))
    return {**outputs, **(out or {})}, result


def foreseen_shapes(model: Model, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """The shapes of the outputs that a run would compute before it reads any size from data."""
    specs, data = model._open().feeds(feeds)
    loaded, sized = model._session.bound_for(specs, data, model._state)
    by_slot = {
        slot: shapes[k]
        for position, _, shapes in sized.stages
        for k, slot, *_ in loaded.stages[position].outputs
    }
    slots = zip(loaded.names, loaded.schedule.outputs, strict=False)
    return {name: by_slot[slot] for name, slot in slots if slot in by_slot}


def model_file(model: Model) -> ModelFile:
    """The parsed file. After a cached load, this is what parses it."""
    return model._session.loader.origin.open()


def devices_of(model: Model) -> list[Device]:
    """Where the model runs, the main device first."""
    return [Device(driver) for driver in model._session.devices.working]


def check_driver(device: Device) -> list[Outcome]:
    """Runs every known-answer test on a GPU, and lets later loads know the result."""
    return check(device._driver, open_store(True))


def missing_backends() -> dict[str, str]:
    """For each backend that has no device, the likely cause and its cure."""
    reasons = {}
    for backend in discovery.BACKENDS:
        try:
            discovery.drivers(backend)
        except DeviceError as error:
            reasons[backend] = str(error)
    return reasons


def share_variables(model: Model, owner: Model) -> None:
    """From now on, `model` reads and writes the variables of `owner` that have the same names."""
    model._state = owner._state


def can_be_variable(tensor: Tensor, spec: TensorSpec, device: Device) -> bool:
    """Whether the tensor fits the input, and the device's kernels can work in its memory."""
    region = tensor._for_run(True)
    is_here = region.space is device._sharing and region.suits_kernels and not region.dma_buf
    fits = spec.shape is not None and shape_fits(spec.shape, tensor.shape)
    return is_here and region.address.memory.is_writable and fits and tensor.dtype == spec.dtype


def lend_variables(model: Model, tensors: Mapping[str, Tensor]) -> None:
    """Makes these tensors the variables of a model that has not run yet."""
    model._state.values = {name: Held(x._for_run(True), x.shape) for name, x in tensors.items()}


def return_variables(model: Model, tensors: Mapping[str, Tensor]) -> bool:
    """Sees to it that the lent tensors hold the variables. True if a run updated all in place."""
    stayed = True
    for name, tensor in tensors.items():
        value, region = model._state.values[name], tensor._for_run(True)
        if not (isinstance(value.memory, Region) and value.memory.address == region.address):
            region.write(value.read())
            stayed = False
    return stayed


def variables_of(model: Model) -> dict[str, Array]:
    """Copies of the variables that a run has assigned since the last reset."""
    return model._state.arrays()
