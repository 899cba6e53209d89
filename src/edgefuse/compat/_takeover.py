"""Puts the drop-ins in place of the real packages, and overrides what applications ask of them.

All of it is kept in the environment, so that child processes inherit it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgefuse.api.device import parse_name
from edgefuse.api.inspection import devices_of
from edgefuse.api.loading import Recipe
from edgefuse.api.model import Model
from edgefuse.api.options import checked_options
from edgefuse.errors import InputError

STAND_INS = str(Path(__file__).resolve().with_name("stand-ins"))
_PACKAGES = ("onnxruntime", "tflite_runtime", "ai_edge_litert", "pyarmnn")


def install(
    backend: str | Sequence[str] | None = None,
    *,
    precision: str | None = None,
    threads: int | None = None,
) -> None:
    """Makes `onnxruntime`, `tflite_runtime`, `ai_edge_litert` and `pyarmnn` the drop-ins, in this
    process and its children. Call it before anything imports them.

    An argument that is given overrides the application's own choice.
    """
    for name in _PACKAGES:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not Path(file).resolve().is_relative_to(Path(STAND_INS).parent):
            raise InputError(f"{name} has been imported already; call install() before that")
    os.environ.update(variables(backend, precision, threads))
    sys.path[:] = [STAND_INS, *(folder for folder in sys.path if folder != STAND_INS)]


def variables(
    backend: str | Sequence[str] | None, precision: str | None, threads: int | None
) -> dict[str, str]:
    """What to add to a process's environment, so that it and its children get the drop-ins."""
    listed = ",".join(map(str, backend)) if isinstance(backend, list | tuple) else backend
    given = {"BACKEND": listed, "PRECISION": precision, "THREADS": threads}
    added = {f"EDGEFUSE_{name}": str(value) for name, value in given.items() if value is not None}
    overrides({**os.environ, **added})
    before = os.environ.get("PYTHONPATH")
    others = [x for x in before.split(os.pathsep) if x != STAND_INS] if before else []
    return {**added, "PYTHONPATH": os.pathsep.join([STAND_INS, *others])}


def overrides(environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The arguments of `ef.load` that the environment sets."""
    found: dict[str, Any] = {}
    for option in ("backend", "precision", "threads"):
        name = f"EDGEFUSE_{option.upper()}"
        if text := environment.get(name, "").strip():
            try:
                found[option] = _parsed(option, text)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
    return found


def _parsed(option: str, text: str) -> Any:
    if option == "precision":
        return checked_options(text.lower(), False, True, 1, 1).precision
    if option == "threads":
        return checked_options(
            "fp32", False, True, int(text) if text.isdecimal() else text, 1
        ).threads
    names = text.lower().replace(" ", "").split(",")
    if names == ["auto"]:
        return "auto"
    for name in names:
        parse_name(name)
    return names


def overridden(recipe: Recipe) -> Recipe:
    return replace(recipe, **overrides())


def announce(model: Model) -> None:
    """Says where a model runs, if that is not what the application's own source would suggest."""
    if sys.stderr and (STAND_INS in sys.path or overrides()):
        loader = model._session.loader
        places = " and ".join(f"{device.backend} ({device.name})" for device in devices_of(model))
        name = "".join(x if x.isprintable() else "?" for x in loader.origin.request.name)
        sys.stderr.write(f"edgefuse: {name} runs on {places}, in {loader.options.precision}\n")
