"""`SessionOptions`, `RunOptions` and their enumerations. A misspelt option raises."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from edgefuse.compat._errors import RunError
from edgefuse.compat.onnxruntime._exceptions import InvalidArgument
from edgefuse.compat.onnxruntime._values import OrtValue
from edgefuse.dtypes import Array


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


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f'{type(self).__name__} has no option "{name}"')
        super().__setattr__(name, value)


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RunError(f'the options have no entry "{key}"')
    return entries[key]


@dataclass
class RunOptions(_Options):
    terminate: bool = False
    """Refuses runs that have not started. It does not stop one that has."""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


@dataclass
class Additions:
    """What the methods of `SessionOptions` have added."""

    extents_by_name: dict[str, int] = field(default_factory=dict)
    extents_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Array] = field(default_factory=dict)
    files: dict[str, memoryview] = field(default_factory=dict)
    """External data that is in memory, by the name that the model has for it."""
    providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)
    policy: OrtExecutionProviderDevicePolicy | None = None
    is_cancelled: bool = False


@dataclass
class SessionOptions(_Options):
    """The options that steer ONNX Runtime's own optimizer, allocator and log have no effect."""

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
    _added: Additions = field(default_factory=Additions)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._added.extents_by_name[name] = int(value)

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        self._added.extents_by_denotation[denotation.lower()] = int(value)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        if name in self._added.initializers:
            raise InvalidArgument(f'the options have an initializer "{name}" already')
        self._added.initializers[name] = np.asarray(value.numpy())

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise RunError(f"there are {len(names)} names and {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise RunError("there must be as many names as buffers and lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._added.files[name] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self._added.providers.append((name, options))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        self._added.policy = policy

    def has_providers(self) -> bool:
        return bool(self._added.providers) or self._added.policy is not None

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Refuses loads that have not started."""
        self._added.is_cancelled = value

    def register_custom_ops_library(self, path: str) -> None:
        """Applications often register one that their model does not need."""
        warnings.warn(f"edgefuse does not load the operators of {path}", stacklevel=2)
