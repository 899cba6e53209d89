"""A contraction seen as a matrix product, whose operands are read a chunk at a time.

A row is an output position, and the summed axis runs over the window and then the channels. A
chunk is made of *pieces*, each of which lies under one tap of the window.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I32, Array, DType
from edgefuse.expr import Dim, Expr, Shape
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.options import Options
from edgefuse.reference import fold
from edgefuse.templates.constants import is_expanded
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import (
    MMA_TF32,
    TF32_NUDGE,
    as_half,
    choose_arithmetic,
    moved_zero,
    rounded_to_tf32,
)
from edgefuse.templates.gpu.grid import typical
from edgefuse.templates.gpu.norms import Norm
from edgefuse.templates.gpu.tiles import Problem
from edgefuse.templates.layer import Layer

_LARGEST_TRIAL = 1 << 22
"""Elements of expanded weights that are worth computing, to see whether they are just halves."""


@dataclass(frozen=True)
class Upstream:
    """Supplies a contraction's input from within the kernel."""

    tensor: Value
    at: Callable[[P.Index], Expr]
    """The element of `tensor` that the input needs at this index. Its lanes may run a little past
    the last channel, unless their number is a multiple of four."""
    loads: int
    work: int = 0
    """Instructions for each element, beyond those that go with its loads."""


@dataclass(frozen=True)
class Bordered:
    """A copy of the input with its padding, as the arithmetic takes it."""

    buffer: ir.Buffer
    shape: Shape


def join(parts: Sequence[Expr]) -> Expr:
    """One vector of the lanes of all the parts."""
    result = parts[0]
    for part in parts[1:]:
        result = ir.shuffle(result, range(result.lanes + part.lanes), part)
    return result


def narrowed(x: Expr, dtype: DType) -> Expr:
    """`x` as `dtype`, undoing a cast from it."""
    return x.args[0] if x.op == "cast" and x.args[0].dtype is dtype else x.cast(dtype)


def is_half(x: Expr, options: Options) -> bool:
    """Whether a product may take this element as a float16."""
    if x.op == "cast" and x.args[0].dtype is F16:
        return True
    kinds = {load.dtype for load in ir.loads(x)}
    return options.precision == "fp16" and F32 not in kinds and bool(kinds)


class Operands:
    def __init__(
        self,
        context: KernelContext,
        layer: Layer,
        upstream: Upstream | None = None,
        norm: Norm | None = None,
    ) -> None:
        self.context, self.layer, self.upstream, self.norm = context, layer, upstream, norm
        self.x, self.w, self.rows = layer.x, layer.w, layer.rows
        self.groups, self.columns = self.w.shape[:2]
        self.channels = (self.w if isinstance(self.w.shape[-1], int) else self.x).shape[-1]
        self.bordered: Bordered | None = None
        self.data = self._known_weights()
        """The weights, if they are to be packed."""
        x_sample = None if upstream else self._sample(self.x, -1)
        if self.data is None:
            w_halves = is_half(self._sample(self.w, -1), context.options)
        else:
            w_halves = self.data.dtype == np.float16
        x_halves = (
            context.options.precision == "fp16"
            if x_sample is None
            else is_half(x_sample, context.options)
        )
        self.arithmetic = choose_arithmetic(
            layer,
            context.target,
            context.options,
            halves=x_halves and w_halves,
            packs=self.data is not None,
            sums_halves=layer.may_use_halves(context),
        )
        self.piece = piece_of(self.channels, self.arithmetic.chunk)
        self.pitch = E.ceil_div(self.channels, self.piece) * self.piece
        """Channels under each tap, with their padding."""
        self.depth = layer.taps * self.pitch
        self.chunks = E.ceil_div(self.depth, self.arithmetic.chunk)
        self.x_zero, self.w_zero = self.layer.x_zero, self.layer.w_zero
        self.held_dtype = self.arithmetic.element
        """What the input's elements are, once they are in a chunk."""
        if self.arithmetic.element is I8:
            self.held_dtype, w_dtype = self.arithmetic.bytes
            self.x_zero = moved_zero(self.x_zero, self.x.dtype, self.held_dtype)
            self.w_zero = moved_zero(self.w_zero, self.w.dtype, w_dtype)
        self.sums_rows = self.arithmetic.is_packed and bool(self.w_zero)
        """The weights' zero point multiplies the sum of each row: one more column, of ones."""
        self.by_columns = (
            self.data is None
            and not all(map(ir.is_contiguous, ir.loads(self._sample(self.w, -1))[:1]))
            and all(map(ir.is_contiguous, ir.loads(self._sample(self.w, 1))[:1]))
        )
        """Whether unpacked weights have neighbouring columns next to each other."""
        self._loads = self._count_loads(x_sample)

    def _known_weights(self) -> Array | None:
        w, options = self.w, self.context.options
        if not w.is_constant:
            return None
        if self.norm:  # Rounded here, so that their sums are those of what is multiplied.
            half = as_half(data := (fold(w) * self.norm.gain.astype(np.float32)), options)
            return rounded_to_tf32(data) if half is None else half
        if not is_expanded(w):
            half = as_half(data := fold(w), options)
            return data if half is None else half
        if w.dtype is F32 and w.size <= _LARGEST_TRIAL:
            data = fold(w)
            half = as_half(data, options)
            return half if half is not None and np.array_equal(half, data) else None
        return None

    def _sample(self, value: Value, axis: int) -> Expr:
        """A load with lanes along `axis`, to look at."""
        index = list(P.axes_of(value.shape))
        if isinstance(size := value.shape[axis], E.Size) or size >= 4:
            index[axis] = E.coordinate("sample", E.as_expr(size // 4)) * 4 + E.lane(4)
        return self.context.load(value, index)

    def _count_loads(self, sample: Expr | None) -> int:
        pieces = self.arithmetic.chunk // self.piece
        if sample is None:
            return pieces * (self.upstream.loads if self.upstream else 1)
        whole = E.as_expr(self.pitch) is E.as_expr(self.channels)
        each = sum(
            1 if whole and ir.is_contiguous(load) else self.piece for load in ir.loads(sample)
        )
        return pieces * max(each, 1)

    @property
    def is_gathered(self) -> bool:
        """Whether a piece of the input takes several loads, as it does if channels come first."""
        return not self.upstream and self._loads > self.arithmetic.chunk // self.piece

    @property
    def bordered_loads(self) -> int:
        """The pieces of a chunk are then neighbours, and compilers merge some of their loads."""
        return min(self.arithmetic.chunk // self.piece, 2)

    def problem(self) -> Problem:
        groups, rows, columns, chunks = map(
            typical, (self.groups, self.rows, self.columns, self.chunks)
        )
        copies, loads = False, self.bordered_loads if self.bordered else self._loads
        if loads == 1 and self.data is not None and not self.upstream:
            with self.context.dry_run():
                row = self.locate(E.coordinate("row", E.as_expr(self.rows)))
                group, chunk = (E.coordinate(f"n{n}", E.as_expr(size))
                                for n, size in enumerate((self.groups, self.chunks)))  # fmt: skip
                copies = as_copy(self.input_chunk(row, group, chunk)) is not None
            copies &= self.arithmetic.is_packed or self.data.itemsize == 4
        # Stepped pointers find their places before the loop, and only padding costs within it.
        is_stepped = not self.context.target.has_fast_int64
        is_plain = self.layer.is_pointwise if is_stepped else self.layer.keeps_pixels
        tap_chunks, rest = divmod(typical(self.pitch), self.arithmetic.chunk)
        return Problem(
            *(self.arithmetic, groups, rows, columns, chunks, loads),
            windowed=not (is_plain or self.bordered),
            packed=self.data is not None,
            copies=copies,
            sums_rows=self.sums_rows,
            normed=self.norm is not None,
            tap_chunks=0 if rest or not is_stepped or self.layer.taps == 1 else tap_chunks,
            work=self.upstream.work * self.arithmetic.chunk if self.upstream else 0,
        )

    def locate(self, row: Expr) -> P.Index:
        """A row's batch and spatial coordinates. A row past the end stands for the last."""
        builder = self.context.builder
        row = builder.let("row", E.minimum(row, self.rows - 1), below=self.rows)
        shape, place = self.layer.y.shape[:-2], self.layer.position(row)
        if self.layer.keeps_pixels and not self.upstream:  # The divisions cancel in the address.
            return place
        return tuple(builder.let("at", at, below=n) for at, n in zip(place, shape, strict=True))

    def _pieces(self, chunk: Expr, *, padded: bool = False) -> list[tuple[P.Index, Expr, Expr]]:
        """For each piece of a chunk: its tap, its channels, and whether they exist. A `padded`
        operand has channels up to the pitch."""
        count, result = self.arithmetic.chunk // self.piece, []
        shape = E.exprs((*self.layer.window.size, self.pitch // self.piece))
        for number in (chunk * count + n for n in range(count)):
            valid = number < self.depth // self.piece
            if self.upstream and valid is not E.TRUE:
                last = self.depth // self.piece
                number = self.context.builder.let("piece", E.minimum(number, last - 1), below=last)
            *taps, first = E.unflatten(number, shape)
            channels = first * self.piece + E.lane(self.piece)
            if E.as_expr(self.pitch) is not E.as_expr(self.channels) and not padded:
                valid &= channels < self.channels
            result.append((tuple(taps), channels, valid))
        return result

    def input_chunk(self, row: P.Index, group: Expr, chunk: Expr) -> Expr:
        """Four lanes. What lies outside the input, or past the last chunk, adds nothing."""
        parts, copy = [], self.bordered
        for taps, channels, valid in self._pieces(chunk, padded=copy is not None):
            place, inside = self.layer.under(row, taps)
            if copy is None:
                parts.append(self.input_piece((*place, group, channels), inside & valid))
                continue
            moved = zip(place, (0, *self.layer.window.before), strict=True)
            index = E.flatten((*(at + n for at, n in moved), group, channels), E.exprs(copy.shape))
            x = ir.load(copy.buffer, index, valid)
            is_nudged = self.arithmetic is MMA_TF32
            parts.append(x if is_nudged else self._piece(x, valid, 0, self.x_zero, self.held_dtype))
        return self._chunk(parts)

    def input_piece(self, index: P.Index, valid: Expr) -> Expr:
        if self.upstream:
            supplied = self.upstream.at(index)
            self.context.supplied[self.upstream.tensor] = lambda *_: supplied
        x = self.context.load(self.x, index, valid)
        return self._piece(x, valid, self.layer.x_zero, self.x_zero, self.held_dtype)

    def weight_chunks(self, group: Expr, first: Expr, count: int, chunk: Expr) -> list[Expr]:
        """Unpacked weights, for `count` columns from `first`, which is a multiple of it."""
        builder, columns = self.context.builder, self.columns
        width = common_width(columns, count) if self.by_columns else 1
        result: list[Expr] = []
        for start in range(0, count, width):
            runs = columns // width
            run = builder.let("run", E.minimum((first + start) // width, runs - 1), below=runs)
            parts: list[list[Expr]] = [[] for _ in range(width)]
            for taps, channels, valid in self._pieces(chunk):
                if width == 1:
                    values = [self.context.load(self.w, (group, run, *taps, channels), valid)]
                else:
                    across, lines = run * width + E.lane(width), []
                    for n in range(self.piece):
                        one = {E.lane(self.piece): E.const(n)} if self.piece > 1 else {}
                        channel, exists = (E.substitute(x, one) for x in (channels, valid))
                        line = self.context.load(self.w, (group, across, *taps, channel), exists)
                        lines.append(narrowed(line, self._held(self.w)))
                    values = [join([ir.shuffle(x, [n]) for x in lines]) for n in range(width)]
                for part, value in zip(parts, values, strict=True):
                    held = self.arithmetic.bytes[1]
                    part.append(self._piece(value, valid, self.layer.w_zero, 0, held))
            result += map(self._chunk, parts)
        return result

    def _held(self, value: Value) -> DType:
        return F16 if self.arithmetic.element is F16 else value.dtype

    def _piece(self, x: Expr, valid: Expr, zero: int, fill: int, held: DType) -> Expr:
        """A piece as the arithmetic takes it. Packed integers keep their zero point, are moved into
        the range of `held`, and take `fill` where not valid."""
        element, lanes, flip = self.arithmetic.element, self.piece, 0
        if element is I8:
            flip = 0x80 * (x.dtype is not held)
        else:
            x, fill = narrowed(x, element) if element is F16 else x.cast(element) - zero, 0
        if self.arithmetic is MMA_TF32:
            x *= TF32_NUDGE
        plain = x.args[0] if x.op == "cast" else x
        if plain.op == "load" and plain.args[1] is valid and not fill and not flip:
            valid = E.TRUE
        x = ir.splat(x, lanes)
        if element.itemsize < 4 and valid.lanes == 1 and lanes * element.itemsize >= 4:
            words = E.bitcast(x, I32) ^ flip * 0x01010101
            words = ir.splat(E.select(valid, words, (fill & 0xFF) * 0x01010101), words.lanes)
            return E.bitcast(words, element)
        x = E.bitcast(x ^ flip, I8) if element is I8 else x
        return ir.splat(E.select(valid, x, fill), lanes)

    def _chunk(self, pieces: Sequence[Expr]) -> Expr:
        return E.bitcast(join(pieces), I32) if self.arithmetic.is_packed else join(pieces)


def piece_of(channels: Dim, chunk: int) -> int:
    """The longest piece that needs no padding or, for odd counts, one that needs little."""
    if isinstance(channels, E.Size):
        return 4
    return max(math.gcd(channels, chunk), min(4, 1 << (channels - 1).bit_length()))


def common_width(extent: Dim, most: int) -> int:
    """The widest vector of up to `most` lanes, a power of two, that always divides `extent`."""
    terms, constant = E.terms_of(E.as_expr(extent))
    return math.gcd(most, constant, *terms.values())


def as_copy(chunk: Expr) -> tuple[ir.Buffer, Expr, Expr] | None:
    """The buffer, start and validity of a chunk that is just 16 aligned bytes of global memory."""
    load = chunk.args[0] if chunk.op == "bitcast" else chunk
    if load.op != "load" or load.lanes * load.dtype.itemsize != 16 or load.args[1].lanes > 1:
        return None
    start, stride = E.lane_stride(load.args[0]) or (E.ZERO, 0)
    if stride != 1 or load.attr.space != "global" or start % load.lanes is not E.ZERO:
        return None
    return load.attr, start, load.args[1]
