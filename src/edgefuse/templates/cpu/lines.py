"""One-dimensional convolutions, as products whose rows overlap.

Before, in `products`, each output's window is copied, so a window of 7 copies each input 7 times:

    for n in block, tap, c: rows[n, tap, c] = x[n + tap * dilation, c]
    for tile, k: sums[tile] += rows[tile, k] * panel[k]

After, the stretch of the input under a block is copied once, with its padding:

    for n in the block's stretch, c: line[n, c] = x[n, c]
    for tile, tap, c: sums[tile] += line[tile + tap * dilation, c] * panel[tap, c]
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.templates.cpu.products import Products
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import vector_loop

_SHORTEST = 32
"""Outputs of each item of a batch. With fewer, tiles are better run across the items."""


class Lines(Products):
    @staticmethod
    def suits(layer: Layer) -> bool:
        return (
            layer.rank == 1
            and layer.dtype.is_float
            and layer.window.size[0] > layer.window.stride[0]
            and (layer.y.shape[0] == 1 or E.hint(layer.y.shape[1]) >= _SHORTEST)
        )

    def _arrange(self) -> None:
        window, channels = self.layer.window, int(self.layer.x.shape[-1])
        self.images, self.pixels = self.layer.y.shape[:2]
        # One more cache line keeps a tile's rows out of one set of the cache.
        self.spacing = channels + 16 * (channels % 256 == 0)
        """From one copied input to the next."""
        joined = window.dilation[0] == 1 and self.spacing == channels
        self.taps, self.run = ((), self.layer.depth) if joined else (window.size, channels)
        self.pitch = window.stride[0] * self.spacing
        self.overhang = (window.span(0) - window.stride[0]) * self.spacing
        self.stride = None

    def _position(self, pixel: Expr) -> P.Index:
        return self._image, pixel

    def _copied(self, row: Expr, taps: P.Index, at: Expr) -> Expr:
        step = self.layer.window.dilation[0] * self.spacing
        return super()._copied(row, (), sum(taps, E.ZERO) * step + at)

    def _copy(self, group: Expr, start: Expr, stop: Expr) -> None:
        context, builder, x, window = (
            self.context,
            self.context.builder,
            self.layer.x,
            self.layer.window,
        )
        with builder.loop("input", (stop - start - 1) * window.stride[0] + window.span(0)) as n:
            place = builder.let("place", window.position(0, start, 0) + n)
            valid = (place >= 0) & (place < x.shape[1])

            def copy(at: Expr) -> None:
                value = context.load_padded(x, (self._image, place, group, at), valid)
                position = self.rows[1] + n * self.spacing + at
                builder.store(self.rows[0], position, self.format.input(value))

            vector_loop(builder, "channel", x.shape[-1], self.format.span(context.target), copy)
