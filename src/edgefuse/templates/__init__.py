"""Templates write the Kernel IR of a group. A tuned one takes it if it can; a generic one always can.

Each family, `cpu` and `gpu`, has `emit(site) -> bool` and `accepts(first, second, tensor, target,
options) -> bool`, which says whether one group can run inside the other's kernel.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates import generic
from edgefuse.templates.site import Site


def _family(target: Target) -> Any:
    name = f"edgefuse.templates.{'gpu' if target.has_work_groups else 'cpu'}"
    return import_module(name) if find_spec(name) else None


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    family = _family(target)
    return hasattr(family, "accepts") and bool(
        family.accepts(first, second, tensor, target, options)
    )


def emit(site: Site) -> None:
    family = _family(site.target)
    if not (hasattr(family, "emit") and family.emit(site)):
        generic.emit(site)
