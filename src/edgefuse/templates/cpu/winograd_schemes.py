"""The transforms of Winograd's method, and which of them suits a layer.

A scheme computes `size` outputs of a filter along one axis, with one product for each input that
they read. It evaluates the filter and the inputs as polynomials at a few points, and interpolates.
More points save more products, but lose more bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, I16, I32
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.cpu.formats import FLOATS, HALVES, OperandFormat
from edgefuse.templates.layer import Layer

Transform = Callable[[Sequence[Expr]], list[Expr]]
_BYTES_A_CYCLE = 8
"""How fast one core reads weights that are in no cache."""
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""With infinity, they leave about as much error along one axis as six points do along two."""
_LONG = 1024
"""A line of varying length that is typically shorter may be a stream's chunk of a few positions,
whose time is that of reading the weights."""
_BLOCK = 48
"""About how many squares are transformed at a time."""


@dataclass(frozen=True)
class Scheme:
    size: int
    """The side of a square of outputs."""
    inputs: Transform
    outputs: Transform
    weights: tuple[tuple[float, ...], ...]
    format: OperandFormat = FLOATS
    finish: Callable[[Expr], Expr] = lambda total: total

    @property
    def side(self) -> int:
        """That of a square's inputs."""
        return len(self.weights)

    @property
    def taps(self) -> int:
        return len(self.weights[0])


@dataclass(frozen=True)
class Cover:
    """How a scheme's squares cover a layer's output. In one dimension, a square is a short line.

    With a dilation of `d`, a square's elements are `d` apart, and `d` squares in a row interleave.
    A window that is longer than the scheme's is cut into pieces of `size` taps. Each piece then
    reads the inputs of a later square, which are transformed anyway.
    """

    layer: Layer
    scheme: Scheme

    @property
    def positions(self) -> int:
        return int(self.scheme.side**self.layer.rank)

    @property
    def dilation(self) -> int:
        return self.layer.window.dilation[0]

    @property
    def pieces(self) -> int:
        return -(-self.layer.window.size[0] // self.scheme.taps)

    @property
    def reach(self) -> int:
        """How many squares further on the last piece reads."""
        return (self.pieces - 1) * self.dilation

    @property
    def grid(self) -> E.Shape:
        """The squares of the input, by batch and axis."""
        batch, *extents = self.layer.y.shape[:-2]
        stretch = self.scheme.size * self.dilation
        return batch, *(E.ceil_div(n, stretch) * self.dilation + self.reach for n in extents)

    def cycles(self, lanes: int) -> float:
        inputs, outputs = E.hints((self.layer.inputs, self.layer.outputs))
        count, weights = E.hint(E.volume(self.grid)), self.pieces * inputs * outputs
        products = max(count, 8) * weights / lanes / 2
        vectors = count * (inputs * (1 + self.reach / _BLOCK) + outputs) / lanes
        transforms = vectors * 3 * self.layer.rank
        return self.positions * (max(products, weights * 4 / _BYTES_A_CYCLE) + transforms)


def _inputs_6(d: Sequence[Expr]) -> list[Expr]:
    a, b = E.fma(d[2], -4, d[4]), E.fma(d[1], -4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = (E.fma(d[n], 4, E.fma(d[n + 2], -5, d[n + 4])) for n in (0, 1))
    return [first, a + b, a - b, E.fma(e, 2, c), E.fma(e, -2, c), last]


def _outputs_4(m: Sequence[Expr]) -> list[Expr]:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, E.fma(d, 2, b), E.fma(c, 4, a), E.fma(d, 8, b) + m[5]]


def _means_4(d: Sequence[Expr]) -> list[Expr]:
    """Half of each sum or difference, so that none is larger than the inputs."""
    a, b = d[1] * 0.5, d[2] * -0.5
    return [E.fma(d[0], 0.5, b), a - b, a + b, E.fma(d[3], -0.5, a)]


def _outputs_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


_FOR_IMAGES = (
    Scheme(
        4,
        _inputs_6,
        _outputs_4,
        ((1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6),
         (1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1)),
    ),
    Scheme(
        2,
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        _outputs_2,
        ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
    ),
)  # fmt: skip
IN_HALVES = Scheme(2, _means_4, _outputs_2, ((2, 0, 0), (1, 1, 1), (-1, 1, -1), (0, 0, 2)), HALVES)
# The weights' transform times 24 is in whole numbers, and each output is then 576 times its sum.
# Its last row is held at a quarter of that, to fit 16 bits.
_IN_INTEGERS = Scheme(
    4,
    _inputs_6,
    lambda m: _outputs_4([*m[:5], m[5] * 4]),
    ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
    OperandFormat(I32, I16, I16, joined=2),
    # Integers wrap, so this is 64 times the sum even where 576 times it has overflowed.
    lambda total: total * pow(9, -1, 1 << 32) >> 6,
)
_FEW_SQUARES = 16
"""Fewer do not pay for reading integer weights, which grow eightfold, from beyond the cache."""


def _times(matrix: Sequence[Sequence[float]], vector: Sequence[Expr]) -> list[Expr]:
    lines = [[(x, float(c)) for x, c in zip(vector, row, strict=True) if c] for row in matrix]
    return [
        reduce(lambda y, term: E.fma(term[0], term[1], y), rest, x * c) for (x, c), *rest in lines
    ]


@cache
def _toom_cook(size: int, taps: int) -> Scheme:
    points = _POINTS[: size + taps - 2]
    others = [[q for q in points if q != p] for p in points]
    inputs = [*([*np.poly(rest)[::-1], 0] for rest in others), [*np.poly(points)[::-1]]]
    outputs = [[*(p**n for p in points), n == size - 1] for n in range(size)]
    weights = [
        tuple(p**n / math.prod(p - q for q in rest) for n in range(taps))
        for p, rest in zip(points, others, strict=True)
    ]
    infinity = tuple(float(n == taps - 1) for n in range(taps))
    return Scheme(size, partial(_times, inputs), partial(_times, outputs), (*weights, infinity))


def _schemes(layer: Layer) -> Sequence[Scheme]:
    window = layer.window
    if (window.size, window.stride) == ((3, 3), (1, 1)) and len(set(window.dilation)) == 1:
        return _FOR_IMAGES
    if window.stride != (1,) or window.size == (1,):
        return ()
    if E.hint(layer.rows) < E.hint(layer.inputs) // 2:
        return ()  # It is a small part of the model's time, and would double a large weight.
    if not isinstance(length := layer.y.shape[1], int) and E.hint(length) < _LONG:
        return ()
    (taps,) = window.size
    whole = [_toom_cook(size, taps) for size in (4, 6) if size + taps - 2 <= len(_POINTS)]
    return whole or [_toom_cook(4, 4)]


def _exact_cover(layer: Layer, target: Target) -> Cover | None:
    """For bytes, where there is no dot product. In a cycle, NEON multiplies eight of them or four
    int16. x86 multiplies them as int16 anyway, in pairs."""
    x, inputs, outputs = layer.x.dtype, int(layer.inputs), int(layer.outputs)
    in_pairs = target.has_feature("sse2") and inputs % 2 == 0
    if not (target.has_feature("neon") or in_pairs) or target.has_dot4:
        return None
    if _schemes(layer) is not _FOR_IMAGES:
        return None
    format = replace(_IN_INTEGERS.format, x_shift=layer.x_zero)
    format = replace(format, dot="s16s16") if in_pairs else format
    cover = Cover(layer, replace(_IN_INTEGERS, format=format))
    count = E.hint(E.volume(cover.grid))
    rate, direct = (4 * target.lanes,) * 2 if in_pairs else (4, 8)
    transforms = (inputs + outputs) * 4 / target.lanes
    cycles = cover.positions * count * (inputs * outputs / rate + transforms)
    is_cold = cover.positions * inputs * outputs * 2 > target.l2_bytes
    if cycles > 0.8 * E.hint(layer.y.size) * 9 * inputs / direct:
        return None
    if is_cold and count < _FEW_SQUARES:
        return None
    # The transforms enlarge an input at most 100 times, and a weight 144 times.
    reach = max(layer.x_zero - x.lowest, x.highest - layer.x_zero)
    sizes = abs(fold(layer.w).astype(np.int64) - layer.w_zero).reshape(outputs, -1)
    fits = max(100 * reach, 144 * int(sizes.max())) <= I16.highest
    return cover if fits and 64 * reach * int(sizes.sum(1).max()) <= I32.highest else None


def choose_cover(layer: Layer, target: Target) -> Cover | None:
    """The one that should take the fewest cycles, if it clearly beats the direct sum."""
    if not isinstance(layer.op, P.Contract) or layer.op.is_exact:
        return None
    if layer.dtype not in (F32, I32) or not layer.w.is_constant:
        return None
    (groups, outputs, *_, inputs), lanes = E.hints(layer.w.shape), target.lanes
    if groups > 1 or min(inputs, outputs) < max(lanes, 16):
        return None
    if layer.dtype is I32:
        return _exact_cover(layer, target)
    direct = E.hint(layer.y.size) * layer.taps * inputs / lanes / 2
    covers = [Cover(layer, scheme) for scheme in _schemes(layer)]
    best = min(covers, key=lambda cover: cover.cycles(lanes), default=None)
    return best if best and best.cycles(lanes) < 0.75 * direct else None
