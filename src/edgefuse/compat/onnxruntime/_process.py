"""The functions that concern the whole process. edgefuse has little for them to set."""

from __future__ import annotations

import edgefuse as ef

VERSION = "1.32.0"
"""Of the ONNX Runtime whose API this is."""


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"edgefuse {ef.__version__}, with the API of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info(), *ef.devices(), sep="\n")


def has_collective_ops() -> bool:
    return False


def _without_effect(*arguments: object, **keywords: object) -> None:
    """There is no log, no telemetry, no library to preload and no allocator to share."""


set_default_logger_severity = set_default_logger_verbosity = _without_effect
set_default_logger_callback = _without_effect
disable_telemetry_events = enable_telemetry_events = _without_effect
create_and_register_allocator = create_and_register_allocator_v2 = _without_effect
preload_dlls = set_global_thread_pool_sizes = set_seed = _without_effect
