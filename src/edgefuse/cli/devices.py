"""`edgefuse devices`"""

from __future__ import annotations

import platform
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import edgefuse as ef
from edgefuse.api.inspection import check_driver, missing_backends
from edgefuse.cli import terminal

SUMMARY = "list the devices found, and the likely cause and cure for those that were not"
EXAMPLES = """
  edgefuse devices
  edgefuse devices --check
  RUSTICL_ENABLE=panfrost edgefuse devices --json
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="run kernels with known answers on each GPU driver, and print a report",
    )


def execute(args: Namespace) -> dict[str, Any]:
    with terminal.progress("Asking the drivers"):
        devices, missing = ef.devices(), missing_backends()
    for backend, name in (("opencl", "OpenCL"), ("vulkan", "Vulkan")):
        if {device.kind for device in devices if device.backend == backend} == {"cpu"}:
            missing[backend] = f"there is no {name} GPU: {_why_no_gpu(backend)}"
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
        if args.check and device.target.has_work_groups:
            with terminal.progress(f"Checking {device.name}"):
                entries[-1]["checks"] = [outcome._asdict() for outcome in check_driver(device)]
    report = {"devices": entries, "missing": missing}
    if not args.check:
        return report
    verdicts = {check["verdict"] for entry in entries for check in entry.get("checks", [])}
    system = f"edgefuse {ef.__version__}, Python {platform.python_version()}, {platform.platform()}"
    return {**report, "system": system, "status": int(bool(verdicts - {"ok"}))}


def _why_no_gpu(backend: str) -> str:
    """A CPU driver must not hide that the GPU's own is missing, or out of reach."""
    if backend == "vulkan":
        from edgefuse.runtime.vulkan import search

        return search.diagnose(Path("/dev"))
    import pyopencl

    from edgefuse.runtime.opencl.search import diagnose

    return diagnose([each.name for each in pyopencl.get_platforms()], Path("/dev"))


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
    if args.check:
        terminal.heading("System")
        terminal.line(report["system"])
        checked = [device for device in report["devices"] if "checks" in device]
        if not checked:
            terminal.line("There is no OpenCL, CUDA or Vulkan driver to check.")
        for device in checked:
            _show_checks(device)


def _show_checks(device: dict[str, Any]) -> None:
    terminal.heading(f"{device['id']}: {device['name']}")
    terminal.line(device["target"]["version"])
    checks = device["checks"]
    terminal.table(
        (
            x["verdict"],
            x["name"],
            x["detail"] or (x["seconds"] and f"{x['seconds'] * 1e3:.3g} ms") or "",
        )
        for x in checks
    )
    terminal.line(f"{sum(x['verdict'] == 'ok' for x in checks)} of {len(checks)} passed.")
