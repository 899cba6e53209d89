"""Tuned templates for processors. The rest of the work uses the generic vector loops."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.constants import is_expanded
from edgefuse.templates.cpu import attention, bands, dots, transposes
from edgefuse.templates.cpu.bands import Bands
from edgefuse.templates.cpu.layer import Layer
from edgefuse.templates.cpu.products import Products
from edgefuse.templates.cpu.rings import least_ring_bytes
from edgefuse.templates.cpu.winograd import Winograd, choose_scheme, has_room
from edgefuse.templates.links import ends_attention
from edgefuse.templates.site import Site

_NARROW_IMAGE = 7
_SMALL_WEIGHTS = 1 << 19
"""Bytes up to which quantized weights of a float layer are simply stored as floats."""


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    return bands.accepts(first, second, tensor, target, options) or attention.accepts(
        first, second, tensor
    )


def chain_scratch(group: Group, target: Target, options: Options) -> int:
    """Attention fits its blocks to the room that there is. Rings cannot shrink."""
    if ends_attention(group):
        return 0
    return options.threads * sum(least_ring_bytes(Layer(part), target) for part in group.chain())


def emit(site: Site) -> bool:
    if site.group.op is None:
        return transposes.emit(site)
    if ends_attention(site.group):
        attention.Attention(site).emit()
        return True
    if not isinstance(site.group.op, P.Contract | P.Pool):
        return False
    layers = [Layer(group) for group in site.group.chain()]
    layer = layers[-1]
    scheme = choose_scheme(layer, site.target)
    if scheme and has_room(site, layer, scheme):
        Winograd(site, layer, scheme).emit()
    elif len(layers) > 1 or (bands.suits(layer) and _prefers_bands(layer)):
        Bands(site, layers).emit()
    elif layer.is_depthwise:
        return False
    elif layer.w.is_constant and not _stays_quantized(layer):
        Products(site, layer, packed=True).emit()
    elif dots.suits(site, layer):
        dots.emit(site, layer)
    elif layer.is_tiny:
        return False
    else:
        Products(site, layer, packed=False).emit()
    return True


def _prefers_bands(layer: Layer) -> bool:
    wide = E.hint(layer.y.shape[2]) >= _NARROW_IMAGE
    return layer.is_depthwise or (wide and set(layer.window.size) != {1})


def _stays_quantized(layer: Layer) -> bool:
    large = E.hint(layer.w.nbytes) > _SMALL_WEIGHTS
    return layer.dtype.is_float and not layer.rank and large and is_expanded(layer.w)
