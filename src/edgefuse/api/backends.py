"""Turns the `backend` argument into devices, in order of preference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from edgefuse.api.device import Device, device, parse_name
from edgefuse.errors import DeviceError, InputError
from edgefuse.runtime import discovery
from edgefuse.runtime.driver import Driver
from edgefuse.target import Target

Backend: TypeAlias = str | Device | Sequence[str | Device]

_LEAST_GAIN = 1.25
"""The estimates are rough, and the processor is the safer choice."""
_GPU_ROUND_TRIP = 100e-6


@dataclass(frozen=True)
class Lineup:
    """Each driver takes what those before it cannot run, and takes over if they fail."""

    drivers: tuple[Driver | None, ...]
    """None stands for the reference backend."""
    notes: tuple[str, ...] = ()


class Workload(NamedTuple):
    float_operations: int
    integer_operations: int
    launches: int


def label(driver: Driver | None) -> str:
    return f"{driver.backend} ({driver.name})" if driver else "reference"


def choose(backend: Backend, threads: int, workload: Callable[[], Workload]) -> Lineup:
    if backend == "auto":
        return _fastest(threads, workload)
    wanted = backend if isinstance(backend, list | tuple) else [backend]
    if not wanted:
        raise InputError("backend must not be an empty list")
    for name in wanted:
        if not isinstance(name, Device):
            parse_name(name)  # Those that are never reached must be spelled right too.
    found: dict[Driver | None, None] = {}
    missing = []
    for name in wanted:
        if found and all(driver is None or driver.backend == "cpu" for driver in found):
            break  # It runs everything, and opening a GPU's driver would spoil a later fork.
        try:
            found[(name if isinstance(name, Device) else device(name))._driver] = None  # type: ignore[arg-type]
        except DeviceError as error:
            if len(wanted) == 1:
                raise
            missing.append(f"{name} is not available: {error}")
    if not found:
        raise DeviceError("\n".join(missing))
    first = f"{label(next(iter(found)))} runs the model, as it was asked to."
    return Lineup(tuple(found), (*missing, first))


def _fastest(threads: int, measure: Callable[[], Workload]) -> Lineup:
    cpu = discovery.drivers("cpu")[0]

    def on_cpu(why: str) -> Lineup:
        return Lineup((cpu,), (f"auto chose {label(cpu)}: {why}",))

    if not discovery.may_have_gpu():
        return on_cpu("this system has no GPU device node.")
    workload = measure()
    baseline = _cpu_seconds(workload, cpu.target, threads)
    if baseline < _LEAST_GAIN * _GPU_ROUND_TRIP:
        return on_cpu(f"at about {_ms(baseline)}, the model is too small to gain from a GPU.")
    gpus, absent = [], []
    for backend in ("cuda", "opencl"):
        try:
            best = discovery.drivers(backend)[0]
        except DeviceError as error:
            absent.append(str(error))
            continue
        if best.kind == "gpu":
            gpus.append(best)
        else:
            absent.append(f"{label(best)} is a driver for the same processor.")
    if not gpus:
        return on_cpu(f"no GPU can be used. {' '.join(absent)}")
    seconds = {gpu: _gpu_seconds(workload, gpu.target) for gpu in gpus}
    gpus.sort(key=seconds.__getitem__)
    estimates = ", ".join(f"{_ms(seconds[gpu])} on {label(gpu)}" for gpu in gpus)
    estimates = f"a run should take about {_ms(baseline)} on cpu, and {estimates}."
    gaining = [gpu for gpu in gpus if _LEAST_GAIN * seconds[gpu] < baseline]
    if not gaining:
        return on_cpu(f"the model is too small to gain from this GPU; {estimates}")
    return Lineup((*gaining, cpu), (f"auto chose {label(gaining[0])}: {estimates}",))


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2g} ms" if seconds < 0.01 else f"{seconds * 1e3:.0f} ms"


def _cpu_seconds(workload: Workload, target: Target, threads: int) -> float:
    """A core does about 1.2 GFLOP/s for each byte of its vectors. More threads help less."""
    rate = 1.2e9 * target.vector_bytes * threads**0.75
    integers = workload.integer_operations / (2.5 if target.has_dot4 else 1)
    return float(workload.float_operations + integers) / float(rate)


def _gpu_seconds(workload: Workload, target: Target) -> float:
    """At batch 1, a compute unit gives about 25 GFLOP/s on a phone's GPU and 60 on a desktop's."""
    rate = target.compute_units * (60e9 if target.fast_local_memory else 25e9)
    launch = 4e-6 if target.dialect == "cuda" else 12e-6
    operations = workload.float_operations + workload.integer_operations
    return _GPU_ROUND_TRIP + workload.launches * launch + operations / rate
