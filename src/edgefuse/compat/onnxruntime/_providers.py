"""Execution providers, and the backends that stand for them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import edgefuse as ef
from edgefuse.compat._backends import why_missing
from edgefuse.compat._errors import ArgumentError
from edgefuse.compat._takeover import overrides

CPU = "CPUExecutionProvider"
BACKENDS = {
    "CUDAExecutionProvider": "cuda",
    "OpenCLExecutionProvider": "opencl",
    "VulkanExecutionProvider": "vulkan",
    CPU: "cpu",
}

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = dict[str, dict[str, str]]


def get_all_providers() -> list[str]:
    return list(BACKENDS)


def get_available_providers() -> list[str]:
    """Those with a GPU, and then the CPU's. An OpenCL driver for the CPU is slower than `cpu`.

    If the environment names backends, no other is offered, so that the application does not put
    its data on a device that the model is not on.
    """
    named = overrides().get("backend", "auto")
    if named == "auto":
        gpus = {device.backend for device in ef.devices() if device.kind == "gpu"}
    else:
        gpus = {name.partition(":")[0] for name in named if not why_missing(name)}
    return [provider for provider, backend in BACKENDS.items() if backend in {*gpus, "cpu"}]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def usable(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> ProviderOptions:
    """The options of each provider that can be had. As in ONNX Runtime, the CPU is always one."""
    if isinstance(providers, str):
        raise ArgumentError(f'providers must be a list, such as ["{providers}"]')
    if options is not None and len(options) != len(providers):
        raise ArgumentError(f"there are {len(providers)} providers and {len(options)} options")
    found: ProviderOptions = {}
    for n, provider in enumerate(providers):
        name, chosen = (
            (provider, options[n] if options else {}) if isinstance(provider, str) else provider
        )
        known = name in BACKENDS
        reason = why_missing(BACKENDS[name]) if known else f"edgefuse has {', '.join(BACKENDS)}"
        if reason is None:
            found.setdefault(name, {str(key): str(value) for key, value in chosen.items()})
        else:
            warnings.warn(f"{name} is not available: {reason}", stacklevel=4)
    found.setdefault(CPU, {})
    return found


def backends_for(providers: ProviderOptions) -> list[str]:
    return [
        BACKENDS[name]
        + (f":{options['device_id']}" if name != CPU and "device_id" in options else "")
        for name, options in providers.items()
    ]
