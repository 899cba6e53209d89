"""ONNX Runtime's `InferenceSession`: `import edgefuse.compat.onnxruntime as ort`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import devices_of, model_file
from edgefuse.compat._backends import why_missing
from edgefuse.compat._errors import ArgumentError, RunError
from edgefuse.dtypes import Array
from edgefuse.importers import TensorSpec

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

_CPU = "CPUExecutionProvider"
_BACKENDS = {"CUDAExecutionProvider": "cuda", "OpenCLExecutionProvider": "opencl", _CPU: "cpu"}
_TYPE_NAMES = {"float32": "float", "float64": "double"}
_NO_VERSION = (1 << 63) - 1

_Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class _Logging:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass
class RunOptions(_Logging):
    terminate: bool = False
    """Refuses runs that have not started. It does not stop one that has."""
    only_execute_path_to_fetches: bool = False


@dataclass
class SessionOptions(_Logging):
    """`intra_op_num_threads` counts. The rest steer ONNX Runtime's own insides, and are kept."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RunError(f'the options have no entry "{key}"')
        return self._entries[key]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    """Those with a GPU, and then the CPU's. An OpenCL driver for the CPU is slower than `cpu`."""
    gpus = {device.backend for device in ef.devices() if device.kind == "gpu"}
    return [provider for provider, backend in _BACKENDS.items() if backend in {*gpus, "cpu"}]


def get_device() -> str:
    return "CPU" if get_available_providers() == [_CPU] else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """There is no log to quieten: edgefuse uses `warnings`."""


def disable_telemetry_events() -> None:
    """There is none to disable."""


def _node_arg(spec: TensorSpec) -> NodeArg:
    element = _TYPE_NAMES.get(spec.dtype.name, spec.dtype.name.replace("_", ""))
    return NodeArg(spec.name, f"tensor({element})", list(spec.shape or ()))


def _usable(
    providers: _Providers, options: Sequence[Mapping[str, Any]] | None
) -> dict[str, dict[str, Any]]:
    """The options of each provider that can be had. As in ONNX Runtime, the CPU is always one."""
    if options is not None and len(options) != len(providers):
        raise ArgumentError(f"there are {len(providers)} providers and {len(options)} options")
    usable = {}
    for n, provider in enumerate(providers):
        name, chosen = (
            (provider, options[n] if options else {}) if isinstance(provider, str) else provider
        )
        known = name in _BACKENDS
        reason = why_missing(_BACKENDS[name]) if known else f"edgefuse has {', '.join(_BACKENDS)}"
        if reason is None:
            usable[name] = dict(chosen)
        else:
            warnings.warn(f"{name} is not available: {reason}", stacklevel=4)
    usable.setdefault(_CPU, {})
    return usable


def _backend(provider: str, options: Mapping[str, Any]) -> str:
    numbered = provider != _CPU and "device_id" in options
    return f"{_BACKENDS[provider]}:{options['device_id']}" if numbered else _BACKENDS[provider]


class InferenceSession:
    """With no `providers`, edgefuse picks the fastest device. `model` is the `edgefuse.Model`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        if self._options.enable_profiling:
            warnings.warn("no profile is written: use `edgefuse bench --profile`", stacklevel=2)
        if self._options.optimized_model_filepath:
            warnings.warn("no optimized model is written: edgefuse has a cache", stacklevel=2)
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        usable = _usable(providers, provider_options) if providers else {}
        backends = [_backend(*entry) for entry in usable.items()]
        threads = self._options.intra_op_num_threads
        self.model = ef.load(self._source, backends or "auto", threads=max(threads, 0) or None)
        self._providers = usable

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        used = {*(device.backend for device in devices_of(self.model)), "cpu"}
        return dict(self._providers) or {name: {} for name in _BACKENDS if _BACKENDS[name] in used}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_node_arg, model_file(self.model).optional_inputs))

    def get_modelmeta(self) -> ModelMetadata:
        found = model_file(self.model).metadata
        texts = ("producer_name", "graph_name", "domain", "description", "graph_description")
        version = found.get("version")
        return ModelMetadata(
            **{key: found.get(key, "") for key in texts},
            version=version if isinstance(version, int) else _NO_VERSION,
            custom_metadata_map=dict(found.get("properties", {})),
        )

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider, so this is always so."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        if run_options is not None and run_options.terminate:
            raise RunError("the run was refused, because its options say to terminate")
        missing = [spec.name for spec in self.model.inputs if spec.name not in input_feed]
        if missing:
            raise ArgumentError(
                f"the inputs {missing} are missing; the feed has {list(input_feed)}"
            )
        known = [spec.name for spec in self.model.outputs]
        for name in output_names or ():
            if name not in known:
                raise ArgumentError(f'the model has no output "{name}"; it has {known}')
        outputs = self.model.run({name: self._array(name, x) for name, x in input_feed.items()})
        return [outputs[name] for name in output_names or known]

    def _array(self, name: str, feed: Any) -> Any:
        """A list takes the input's type. Arrays are never cast."""
        if not isinstance(feed, list):
            return feed
        dtypes = {spec.name: spec.dtype for spec in self.model.inputs}
        try:
            return np.array(feed, dtypes.get(name))
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f'the list for input "{name}" is not a tensor: {error}') from error
