"""Video frames, whose colour has half the resolution of their brightness, as RGB."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32, U8
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.operators.elementwise import iota
from edgefuse.operators.indexing import gather

LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
"""Of red and of blue, in each of the ITU's standards."""
_FRACTION_BITS = 16


def yuv420_to_rgb(frames: Value, *, planar: bool, standard: str, full_range: bool) -> Value:
    """From bytes `(N, 3 * H / 2, W)` to `(N, H, W, 3)`, in integers, so that all devices agree.

    After the H rows of Y come U and V for each block of 2x2 pixels: in turn, or if `planar`, all
    of U and then all of V.
    """
    count, rows, width = frames.shape
    height = rows // 3 * 2
    shape = (count, height, width, 1)

    def chroma(plane: int) -> Value:
        def place(at: tuple[Expr, ...]) -> tuple[Expr, ...]:
            n, y, x, _ = at
            if not planar:
                return n, height + y // 2, x // 2 * 2 + plane
            half_row = plane * (rows // 3) + y // 2
            return n, height + half_row // 2, half_row % 2 * (width // 2) + x // 2

        return gather(frames, shape, [], lambda at, _: place(tuple(at)))

    red, blue = LUMA_WEIGHTS[standard]
    green = 1 - red - blue
    black, luma_gain, chroma_gain = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
    from_u = (0, -2 * blue * (1 - blue) / green, 2 * (1 - blue))
    from_v = (2 * (1 - red), -2 * red * (1 - red) / green, 0)

    def convert(y: Expr, u: Expr, v: Expr, channel: Expr) -> Expr:
        total = (y.cast(I32) - black) * _fixed(luma_gain) + _fixed(0.5)
        for sample, weights in ((u, from_u), (v, from_v)):
            r, g, b = (_fixed(weight * chroma_gain) for weight in weights)
            total += (sample.cast(I32) - 128) * E.select(
                channel < 1, r, E.select(channel < 2, g, b)
            )
        return E.minimum(E.maximum(total >> _FRACTION_BITS, 0), 255).cast(U8)

    luma = gather(frames, shape, [], lambda at, _: at[:3])
    return apply(convert, luma, chroma(0), chroma(1), iota((1, 1, 1, 3), 3, I32))


def _fixed(x: float) -> Expr:
    return E.const(round(x * (1 << _FRACTION_BITS)), I32)
