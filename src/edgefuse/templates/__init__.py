"""Templates write a group's Kernel IR. A tuned one takes it if it can; a generic one always can."""

from __future__ import annotations

from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates import cpu, generic, gpu
from edgefuse.templates.site import Site


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    """Whether `first` can run inside the kernel of `second`, so that `tensor` is virtual."""
    family = gpu.accepts if target.has_work_groups else cpu.accepts
    return family(first, second, tensor, target, options)


def emit(site: Site) -> None:
    if not (gpu if site.target.has_work_groups else cpu).emit(site):
        generic.emit(site)
