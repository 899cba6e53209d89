"""PyArmNN's backends, optimizer and runtime."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import edgefuse as ef
from edgefuse.api.loading import Recipe
from edgefuse.compat._backends import why_missing
from edgefuse.compat._errors import RunError, raising
from edgefuse.compat._takeover import announce, overridden
from edgefuse.compat.armnn._parsers import INetwork
from edgefuse.compat.armnn._tensors import Binding, ConstTensor, Tensor, TensorInfo

BACKENDS = {"GpuAcc": "opencl", "CpuAcc": "cpu", "CpuRef": "reference"}


class BackendId(str):
    def Get(self) -> str:
        return str(self)

    def IsCpuRef(self) -> bool:
        return self == "CpuRef"


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(BackendId(name) for name in BACKENDS if _why_missing(name) is None)

    def __str__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: [{', '.join(self.GetSupportedBackends())}]}}"


@dataclass
class CreationOptions:
    """Kept, with no effect."""

    m_DynamicBackendsPath: str = ""
    m_EnableGpuProfiling: bool = False
    m_GpuAccTunedParameters: Any = None


@dataclass
class INetworkProperties:
    """Kept, with no effect: memory is imported wherever the device can."""

    m_ImportEnabled: bool = False
    m_ExportEnabled: bool = False


@dataclass
class OptimizerOptions:
    """`m_ReduceFp32ToFp16` is `precision="fp16"`. The rest are kept, with no effect."""

    m_ReduceFp32ToFp16: bool = False
    m_Debug: bool = False
    m_ReduceFp32ToBf16: bool = False
    m_ImportEnabled: bool = False


@dataclass(frozen=True)
class IOptimizedNetwork:
    network: INetwork
    model: ef.Model


def _why_missing(name: str) -> str | None:
    return why_missing(BACKENDS[name]) if name in BACKENDS else "edgefuse has no such backend"


def preferred_backends(names: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Our names for those of Arm NN's backends that can be had, and why the others cannot."""
    reasons = {name: _why_missing(name) for name in names}
    messages = tuple(f"{name} is not available: {why}" for name, why in reasons.items() if why)
    if len(messages) == len(reasons):
        raise RunError("\n".join(["none of the preferred backends can be used", *messages]))
    return [BACKENDS[name] for name, why in reasons.items() if not why], messages


def Optimize(
    network: INetwork,
    backendPreferences: Sequence[BackendId],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """The compiled network, and a message for each preferred backend that is missing."""
    backends, messages = preferred_backends(backendPreferences)
    with raising(RunError):
        recipe = Recipe(
            network.content,
            backends,
            shapes={name: info.GetShape() for name, (_, info) in network.inputs.items()},
            precision="fp16" if options and options.m_ReduceFp32ToFp16 else "fp32",
        )
        model = overridden(recipe).load()
    announce(model)
    return IOptimizedNetwork(network, model), messages


def _bound(bindings: dict[str, Binding], wanted: int) -> tuple[str, TensorInfo]:
    for name, (binding, info) in bindings.items():
        if binding == wanted:
            return name, info
    known = {name: binding for name, (binding, _) in bindings.items()}
    raise RunError(f"the network has no binding {wanted}; it has {known}")


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        self._networks: dict[int, IOptimizedNetwork] = {}
        self._ids = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        """The network's id, and no messages."""
        number = next(self._ids)
        self._networks[number] = network
        return number, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._loaded(networkId).model.close()
        del self._networks[networkId]

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _bound(self._loaded(networkId).network.inputs, layerId)[1]

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _bound(self._loaded(networkId).network.outputs, layerId)[1]

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        """Runs the network, and returns once the output tensors are filled."""
        loaded = self._loaded(networkId)
        feeds, out = (
            {_bound(bindings, n)[0]: x.get_memory_area().reshape(x.GetShape()) for n, x in tensors}
            for bindings, tensors in (
                (loaded.network.inputs, inputTensors),
                (loaded.network.outputs, outputTensors),
            )
        )
        with raising(RunError):
            loaded.model.run(feeds, out=out)

    def _loaded(self, number: int) -> IOptimizedNetwork:
        if number not in self._networks:
            raise RunError(f"no network is loaded with the id {number}")
        return self._networks[number]
