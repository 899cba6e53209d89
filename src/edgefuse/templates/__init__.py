"""Templates write a group's Kernel IR. A tuned one takes it if it can; a generic one always can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from edgefuse.fusion import Chaining, Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates import cpu, generic, gpu
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import tally
from edgefuse.templates.gpu.side_by_side import emit_side_by_side


def chaining(target: Target, options: Options) -> Chaining:
    def on_gpu(first: Group, second: Group, tensor: Value) -> bool:
        return gpu.accepts(first, second, tensor, target, _options_for([first, second], options))

    if target.has_work_groups:  # Chains pass their tensors in registers and local memory.
        return Chaining(on_gpu, lambda _: 0, gpu.completes, partial(tally.accepts, target=target))
    return Chaining(
        partial(cpu.accepts, target=target, options=options),
        partial(cpu.chain_scratch, target=target, options=options),
    )


def emit(context: KernelContext) -> None:
    context.options = _options_for(context.group.parts or [context.group], context.options)
    if any(part.anchors for part in context.group.parts):
        tally.emit_tally(context)
    elif context.group.parts:
        emit_side_by_side(context, generic.emit)
    elif not (gpu if context.target.has_work_groups else cpu).emit(context):
        generic.emit(context)


def _options_for(groups: Sequence[Group], options: Options) -> Options:
    """Products that the file has in float16 run as those of `precision="fp16"` do."""
    anchors = [part.op for group in groups for part in group.chain()]
    halves = [op.of_halves for op in anchors if isinstance(op, P.Contract)]
    return replace(options, precision="fp16") if halves and all(halves) else options
