"""Tuned templates for processors. The rest of the work uses the generic vector loops."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import (
    attention,
    bands,
    channels,
    dots,
    groups,
    planes,
    radix_sort,
    statistics,
    transposes,
)
from edgefuse.templates.cpu.bands import Bands
from edgefuse.templates.cpu.blocks import BlockProducts
from edgefuse.templates.cpu.lines import Lines
from edgefuse.templates.cpu.operands import integers_for_panels, is_packed
from edgefuse.templates.cpu.products import Products
from edgefuse.templates.cpu.rings import least_ring_bytes
from edgefuse.templates.cpu.suppression import Suppression
from edgefuse.templates.cpu.tally import tally_bytes
from edgefuse.templates.cpu.tied import supply_tied_tables
from edgefuse.templates.cpu.winograd import Winograd, cover_in
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import ends_attention

_NARROW_IMAGE = 7
_MANY_OUTPUTS = 128


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    return bands.accepts(first, second, tensor, target, options) or attention.accepts(
        first, second, tensor
    )


def chain_scratch(group: Group, target: Target, options: Options) -> int:
    """Attention fits its blocks to the room that there is. Rings cannot shrink."""
    if ends_attention(group):
        return 0
    return options.threads * sum(least_ring_bytes(Layer(part), target) for part in group.chain())


def emit(context: KernelContext) -> bool:
    supply_tied_tables(context)
    if context.group.op is None:
        return transposes.emit(context)
    if ends_attention(context.group):
        attention.emit(context)
        return True
    if isinstance(context.group.op, P.Suppress):
        Suppression(context).emit()
        return True
    if isinstance(context.group.op, P.Reduce):
        return statistics.emit(context)
    if isinstance(context.group.op, P.Sort):
        return radix_sort.emit(context)
    if isinstance(context.group.op, P.BlockProduct):
        BlockProducts(context).emit()
        return True
    if not isinstance(context.group.op, P.Contract | P.Pool):
        return False
    layers = [Layer(group) for group in context.group.chain()]
    layer = layers[-1]
    context.room -= tally_bytes(context, layer)
    if len(layers) == 1 and planes.suits(context, layer):
        planes.Planes(context, layer).emit()
    elif channels.has_narrow_groups(layer, context.target):
        channels.Channels(context, layer).emit()
    elif groups.suits(layer, context.target):
        groups.Groups(context, layer).emit()
    elif cover := cover_in(context, layer):
        Winograd(context, cover).emit()
    elif len(layers) > 1 or (bands.suits(layer) and _prefers_bands(layer)):
        Bands(context, layers).emit()
    elif layer.is_depthwise:
        if not channels.suits(layer):
            return False
        channels.Channels(context, layer).emit()
    elif is_packed(layer):
        (Lines if Lines.suits(layer) else Products)(context, layer, packed=True).emit()
    else:
        return _emit_unpacked(context, layer)
    return True


def _emit_unpacked(context: KernelContext, layer: Layer) -> bool:
    """A product of two activations, or one whose weights stay quantized."""
    few = dots.is_preferred(context, layer)
    if not few.is_const and integers_for_panels(context, layer):
        few = E.FALSE  # Panels serve one row too, and the weights are then held in one form.
    if few is E.FALSE and layer.is_tiny:
        return False
    if few is not E.FALSE:
        with context.only_when(few):
            dots.emit(context, layer)
    if few is not E.TRUE:
        with context.only_when(~few):
            Products(context, layer, packed=False).emit()
    return True


def _prefers_bands(layer: Layer) -> bool:
    """Windows that do not overlap are copied only once as rows, whose tiles then cross lines."""
    window, is_wide = layer.window, E.hint(layer.y.shape[2]) >= _NARROW_IMAGE
    are_patches = window.size == window.stride and E.hint(layer.outputs) >= _MANY_OUTPUTS
    return layer.is_depthwise or (is_wide and set(window.size) != {1} and not are_patches)
