"""`edgefuse devices`"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import edgefuse as ef
from edgefuse.api.inspection import missing_backends
from edgefuse.cli import terminal

SUMMARY = "list the devices found, and the likely cause and cure for those that were not"
EXAMPLES = """
  edgefuse devices
  RUSTICL_ENABLE=panfrost edgefuse devices --json
"""


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def execute(args: Namespace) -> dict[str, Any]:
    with terminal.progress("Asking the drivers"):
        devices, missing = ef.devices(), missing_backends()
    if {device.kind for device in devices if device.backend == "opencl"} == {"cpu"}:
        missing["opencl"] = f"there is no OpenCL GPU: {_why_no_gpu()}"
    entries = []
    seen: Counter[str] = Counter()
    for device in devices:
        number = seen[device.backend]
        seen[device.backend] += 1
        entries.append(
            {
                "id": f"{device.backend}:{number}" if number else device.backend,
                **{key: getattr(device, key) for key in ("backend", "name", "kind")},
                "imports": list(device.imports),
                "exports": list(device.exports),
                "target": asdict(device.target),
            }
        )
    return {"devices": entries, "missing": missing}


def _why_no_gpu() -> str:
    """A CPU driver must not hide that the GPU's own is missing, or out of reach."""
    import pyopencl

    from edgefuse.runtime.opencl.search import diagnose

    return diagnose([platform.name for platform in pyopencl.get_platforms()], Path("/dev"))


def _abilities(target: dict[str, Any]) -> str:
    if target["has_work_groups"]:
        found = [terminal.counted(target["compute_units"], "compute unit")]
    elif target["triple"]:
        found = [f"{8 * target['vector_bytes']}-bit vectors"]
    else:
        return "unfused, for checking"
    return ", ".join(found + ["8-bit dot product"] * bool(target["dot4"]))


def show(report: dict[str, Any], args: Namespace) -> None:
    terminal.table(
        (
            (device["id"], device["kind"], device["name"], _abilities(device["target"]))
            for device in report["devices"]
        ),
        ("--backend", "kind", "device", ""),
    )
    if report["missing"]:
        terminal.heading("Not found")
    for backend, cause in report["missing"].items():
        terminal.line(f"{backend}: {cause}")
