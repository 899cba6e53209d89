"""The devices that a model runs on, and how `backend="auto"` chooses them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from edgefuse.cache import Store
from edgefuse.errors import DeviceError
from edgefuse.program import Workload
from edgefuse.runtime import discovery
from edgefuse.runtime.driver import Driver
from edgefuse.session.health import fault_of
from edgefuse.target import Target

_LEAST_GAIN = 1.25
"""The estimates are rough, and the processor is the safer choice."""
_GPU_ROUND_TRIP = 100e-6


@dataclass(frozen=True)
class DeviceList:
    """Each driver takes what those before it cannot run, and takes over if they fail."""

    drivers: tuple[Driver, ...]
    notes: tuple[str, ...] = ()

    @cached_property
    def working(self) -> tuple[Driver, ...]:
        """Those that can get work: up to the first that runs everything."""
        able = (n for n, driver in enumerate(self.drivers) if driver.target.runs_everything)
        return self.drivers[: next(able, 0) + 1]


def fastest(threads: int, measure: Callable[[], Workload], store: Store | None) -> DeviceList:
    cpu = discovery.drivers("cpu")[0]

    def on_cpu(why: str) -> DeviceList:
        return DeviceList((cpu,), (f"auto chose {cpu.target.label}: {why}",))

    if not discovery.may_have_gpu():
        return on_cpu("this system has no GPU device node.")
    workload = measure()
    baseline = _cpu_seconds(workload, cpu.target, threads)
    if baseline < _LEAST_GAIN * _GPU_ROUND_TRIP:
        return on_cpu(f"at about {_ms(baseline)}, the model is too small to gain from a GPU.")

    def gains(gpu: Driver) -> bool:
        return _LEAST_GAIN * _gpu_seconds(workload, gpu.target) < baseline

    gpus, absent = _gpus(lambda gpu: gains(gpu) and bool(fault_of(gpu, store)))
    if not gpus:
        return on_cpu(f"no GPU can be used. {' '.join(absent)}")
    seconds = {gpu: _gpu_seconds(workload, gpu.target) for gpu in gpus}
    gpus.sort(key=seconds.__getitem__)
    estimates = ", ".join(f"{_ms(seconds[gpu])} on {gpu.target.label}" for gpu in gpus)
    estimates = f"a run should take about {_ms(baseline)} on cpu, and {estimates}."
    gaining = list(filter(gains, gpus))
    if not gaining:
        return on_cpu(f"the model is too small to gain from this GPU; {estimates}")
    faults = {gpu: fault for gpu in gaining if (fault := fault_of(gpu, store))}
    sound = [gpu for gpu in gaining if gpu not in faults]
    if not sound:
        return on_cpu(" ".join(faults.values()))
    chosen = f"auto chose {sound[0].target.label}: {estimates}"
    return DeviceList((*sound, cpu), (chosen, *faults.values()))


def _gpus(is_faulty: Callable[[Driver], bool]) -> tuple[list[Driver], list[str]]:
    """The best GPU of each backend, and why the other backends have none.

    Vulkan has been tried least, so it offers only a GPU that no other backend can use.
    """
    gpus, absent = list[Driver](), []
    for backend in ("cuda", "opencl", "vulkan"):
        try:
            found = discovery.drivers(backend)
        except DeviceError as error:
            absent.append(str(error))
            continue
        if found[0].kind != "gpu":
            absent.append(f"{found[0].target.label} is a driver for the same processor.")
        others = gpus if backend == "vulkan" else []
        for driver in found:
            twins = (other for other in others if _is_same_gpu(driver, other))
            if driver.kind == "gpu" and all(map(is_faulty, twins)):
                gpus.append(driver)
                break
    return gpus, absent


def _is_same_gpu(a: Driver, b: Driver) -> bool:
    """Drivers agree on a GPU's vendor, or else on its name up to a remark in brackets."""
    return 0 != a.vendor == b.vendor or a.name.partition(" (")[0] == b.name.partition(" (")[0]


def with_faults(devices: DeviceList, store: Store | None) -> DeviceList:
    """The same devices, with a warning for each that gets work and has a faulty driver."""
    faults = [fault for driver in devices.working if (fault := fault_of(driver, store))]
    for fault in faults:
        warnings.warn(f"Results may be wrong, because {fault}", RuntimeWarning, stacklevel=2)
    return DeviceList(devices.drivers, (*devices.notes, *faults))


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2g} ms" if seconds < 0.01 else f"{seconds * 1e3:.0f} ms"


def _cpu_seconds(workload: Workload, target: Target, threads: int) -> float:
    """Each further thread helps less."""
    rate = target.costs.unit_flops * threads**0.75
    integers = workload.integer_operations / (2.5 if target.has_dot4 else 1)
    return float(workload.float_operations + integers) / float(rate)


def _gpu_seconds(workload: Workload, target: Target) -> float:
    rate, launch = target.compute_units * target.costs.unit_flops, target.costs.launch_seconds
    operations = workload.float_operations + workload.integer_operations
    return _GPU_ROUND_TRIP + workload.launches * launch + operations / rate
