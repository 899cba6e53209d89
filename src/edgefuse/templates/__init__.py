"""Templates write a group's Kernel IR. A tuned one takes it if it can; a generic one always can."""

from __future__ import annotations

from functools import partial

from edgefuse.fusion import Chaining
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates import cpu, generic, gpu
from edgefuse.templates.context import KernelContext


def chaining(target: Target, options: Options) -> Chaining:
    if target.has_work_groups:  # Chains pass their tensors in registers and local memory.
        return Chaining(partial(gpu.accepts, target=target, options=options), lambda _: 0)
    return Chaining(
        partial(cpu.accepts, target=target, options=options),
        partial(cpu.chain_scratch, target=target, options=options),
    )


def emit(context: KernelContext) -> None:
    if not (gpu if context.target.has_work_groups else cpu).emit(context):
        generic.emit(context)
