"""Tuned templates for GPUs, chosen by the roles of a group's axes.

Desktop GPUs stage tiles through local memory and fuse anchors through it. Those whose local memory
is ordinary memory, as on Mali and Adreno, keep to register tiles and vectors of four.
"""

from __future__ import annotations

from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import scans, windows
from edgefuse.templates.gpu.attention import accepts_attention, emit_attention
from edgefuse.templates.gpu.blocks import accepts_norm, emit_block_products
from edgefuse.templates.gpu.contraction import (
    accepts_depthwise,
    accepts_folded_norm,
    emit_contraction,
)
from edgefuse.templates.gpu.rows import emit_rows
from edgefuse.templates.gpu.sort import emit_sort
from edgefuse.templates.gpu.suppression import emit_suppression
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import ends_attention


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    if isinstance(second.op, P.BlockProduct):
        return accepts_norm(first, second, tensor, target)
    if accepts_attention(first, second, tensor, target):
        return True
    kinds = (accepts_depthwise, accepts_folded_norm) if target.fast_local_memory else ()
    return any(kind(first, second, tensor, target, options) for kind in kinds)


def completes(group: Group) -> bool:
    """A product and its softmax share a kernel only with a second product."""
    return not isinstance(group.op, P.Reduce)


def emit(context: KernelContext) -> bool:
    group = context.group
    if isinstance(group.op, P.BlockProduct):
        emit_block_products(context)
    elif ends_attention(group):
        emit_attention(context)
    elif isinstance(group.op, P.Suppress):
        emit_suppression(context)
    elif isinstance(group.op, P.Sort):
        emit_sort(context)
    elif isinstance(group.op, P.Reduce):
        emit_rows(context)
    elif isinstance(group.op, P.Scan) and scans.suits(context):
        scans.emit_scan(context)
    elif not isinstance(group.op, P.Contract | P.Pool):
        return False
    elif windows.suits(layer := Layer(group)):
        windows.emit_windows(context, layer)
    else:
        emit_contraction(context, layer)
    return True
