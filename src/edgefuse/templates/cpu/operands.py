"""The right operand of a product, in panels: packed beforehand, or copied as the kernel runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BF16, F16, F32, I8, I16, Array
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.constants import empty_aligned, is_expanded, is_widened, pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.formats import OperandFormat
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.tiles import MANY_ROWS, Tile
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import vector_loop

_FEW_ROWS = 16
"""Up to this many rows, reading a weight costs more than widening it each time that it is used."""
_SMALL_WEIGHTS = 1 << 19
"""Bytes up to which quantized weights of a float layer are simply stored as floats."""


def is_packed(layer: Layer) -> bool:
    """Whether the weights are held ready to multiply: constants, unless they stay quantized."""
    large = E.hint(layer.w.nbytes) > _SMALL_WEIGHTS
    may_stay = layer.dtype.is_float and not layer.rank and large
    return layer.w.is_constant and not (
        may_stay and is_expanded(layer.w) and not is_widened(layer.w)
    )


@dataclass(frozen=True)
class Turn:
    """Which of the tiles that use a panel one is. Each fetches a share of the next panel."""

    number: Expr = E.ZERO
    tiles: Dim = 1
    rows: tuple[Expr, Expr, Expr] | None = None
    """If the tiles differ in height: the rows before this one, its own, and those of all."""

    def share(self, width: int) -> tuple[Expr, Expr]:
        """Where its part of `range(width)` starts, and how long that is."""
        if self.rows is None:
            each = E.as_expr(E.ceil_div(width, self.tiles))
            return self.number * each, each
        before, own, total = self.rows
        return before * width // total, (own * width + total - 1) // total


class Panels(ABC):
    """The right operand, in panels as wide as a tile. `select` makes one current."""

    @abstractmethod
    def select(self, group: Expr, column: Expr, width: int, once: Expr = E.FALSE) -> None:
        """Where `once` holds, the panel will be loaded only with `once`."""

    @abstractmethod
    def load(self, step: Expr, columns: Expr, *, once: bool = False) -> Expr:
        """A vector of the panel's columns at one step of the sum, as the format's words.

        `once` says that it serves a low tile, for which a copy would not pay.
        """

    @abstractmethod
    def start(self, columns: Expr) -> Expr | None:
        """What the sums of these columns start from."""

    def prefetch(self, step: Expr, steps: int, turn: Turn) -> None:
        """Fetches the share of the next panel that falls to these steps of a tile."""
        return


class PackedPanels(Panels):
    """Constants as `[group][panel][step][column]`, with a word of the format at each place.

    With an `offset`, each weight is held as a signed byte that is so much less than it.
    """

    def __init__(
        self,
        context: KernelContext,
        format: OperandFormat,
        words: Array,
        steps: int,
        start: Array | None,
        source: Value,
        offset: int | None = None,
    ) -> None:
        self._context, self._format, self._steps, self._offset = context, format, steps, offset
        self._columns = words[0].size // steps
        self._buffer = context.constant("weights", words, source)
        self._start = None if start is None else context.constant("bias", start)
        self._cold = words.nbytes > context.target.l2_bytes // 16
        self.is_widened = format.total is F32 and self._buffer.dtype.is_narrow

    def select(self, group: Expr, column: Expr, width: int, once: Expr = E.FALSE) -> None:
        self._first, self._width = group * self._columns + column, width

    def load(self, step: Expr, columns: Expr, *, once: bool = False) -> Expr:
        position = self._first * self._steps + step * self._width + columns
        held = ir.load(self._buffer, position)
        if self._offset is not None:
            held = E.bitcast(held, I8).cast(I16) + self._offset
        return self._format.words(held)

    def start(self, columns: Expr) -> Expr | None:
        return None if self._start is None else ir.load(self._start, self._first + columns)

    def prefetch(self, step: Expr, steps: int, turn: Turn) -> None:
        if self._cold:
            (start, share), tiles = turn.share(self._width), turn.tiles
            line = 64 // self._buffer.dtype.itemsize
            # Far fewer tiles than is typical must still fetch the whole panel between them.
            fewest = tiles if isinstance(tiles, int) else max(E.hint(tiles) // 8, 1)
            following = (self._first + self._width) * self._steps
            for offset in range(0, -(-self._width // fewest) * steps, line):
                position = following + start * self._steps + step * share + offset
                self._context.builder.prefetch(self._buffer, position)


def in_panels(data: Array, width: int) -> Array:
    """`(G, M, steps)` as `[group][panel][step][column]`. The last panel may be narrow."""
    groups, columns, steps = data.shape
    packed, split = empty_aligned((groups, columns * steps), data.dtype), columns // width * width
    for part, place in (
        (data[:, :split], packed[:, : split * steps]),
        (data[:, split:], packed[:, split * steps :]),
    ):
        if part.size:
            panels = part.reshape(groups, -1, min(part.shape[1], width), steps).swapaxes(2, 3)
            np.copyto(place.reshape(panels.shape), panels)
    return packed


def _byte_offset(layer: Layer, format: OperandFormat, data: Array) -> int | None:
    """What to take from weights that are multiplied in 16 bits, so that they are held in 8."""
    if format.w_type is not I16 or E.hint(layer.rows) > _FEW_ROWS:
        return None
    low, high = int(data.min()), int(data.max())
    offset = min(low + 128, 0) or max(high - 127, 0)
    return offset if high - low < 256 else None


def shortened(layer: Layer, data: Array, target: Target) -> Array:
    """A layer's weights `in_16_bits`, if it may have few rows."""
    rows = layer.rows
    most = _FEW_ROWS if isinstance(rows, int) or layer.rank else MANY_ROWS - 1
    return in_16_bits(data, target) if E.hint(rows) <= most else data


def in_16_bits(data: Array, target: Target) -> Array:
    """Large float32 weights in 16 bits, if that holds them exactly.

    It does hold those of a model that was trained or published in 16 bits, however it was exported.
    """
    if data.dtype != F32.numpy or data.nbytes <= target.l2_bytes // 4:
        return data
    if (np.ascontiguousarray(data.flat[:256]).view(np.uint32) % (1 << 13)).any():
        return data
    for dtype in (BF16, F16) if target.has_float16 else (BF16,):
        with np.errstate(all="ignore"):
            if np.array_equal(short := data.astype(dtype.numpy), data):
                return short
    return data


def pack(
    context: KernelContext, layer: Layer, format: OperandFormat, tile: Tile, run: int
) -> PackedPanels:
    """The layer's weights for sums that go `run` terms at a time."""
    data = format.weights(fold(layer.w)).reshape(*E.hints(layer.w.shape[:2]), -1, run)
    start = format.start(data, layer.biased[1])
    data = shortened(layer, data, context.target)
    data = pad_axis(pad_axis(data, 3, format.pack), 1, tile.lanes)
    groups, columns = data.shape[:2]
    if (offset := _byte_offset(layer, format, data)) is not None:
        data = (data - offset).astype(np.int8)
    if format.dot:
        data = np.ascontiguousarray(data).view(f"i{format.pack * data.itemsize}")
    words = data.reshape(groups, columns, -1)
    packed, steps = in_panels(words, tile.width), words.shape[2]
    if format.is_long:
        halves = packed.view(np.int16).reshape(-1, tile.lanes, 2)
        halves[:] = halves.swapaxes(1, 2).reshape(halves.shape)
    start = None if start is None else pad_axis(start, 1, tile.lanes)
    return PackedPanels(context, format, packed, steps, start, layer.w, offset)


def transposed(vectors: list[Expr]) -> list[Expr]:
    """A square of lanes, mirrored in its diagonal. Squares of four are mirrored where they lie, and
    then change places: x86 moves elements between such fours slowly, but whole fours quickly."""
    count, side = len(vectors), min(len(vectors), 4)
    half, starts = side // 2, range(0, count, side)
    zips = [
        [first + at + n + other for first in starts for n in range(half) for other in (0, count)]
        for at in (0, half)
    ]
    for _ in range(half.bit_length()):
        vectors = [
            ir.shuffle(vectors[first + n], picks, vectors[first + n + half])
            for first in starts
            for n in range(half)
            for picks in zips
        ]
    while side < count:
        lanes = [n + (count - side) * bool(n & side) for n in range(count)]
        vectors = [
            ir.shuffle(vectors[n & ~side], [at + (n & side) for at in lanes], vectors[n | side])
            for n in range(count)
        ]
        side *= 2
    return vectors


def integers_of(w: Value) -> tuple[Value, Array] | None:
    """The constant that `w` is dequantized from, and its data in the order of `w`."""
    views, source = [], w
    while source.is_constant and is_expanded(source):
        whole = [x for x in source.inputs if E.hint(x.size) == E.hint(w.size)]
        if len(whole) != 1 or not isinstance(source.op, P.Map | P.Rearrangement):
            return None
        views += [source] if isinstance(source.op, P.Rearrangement) else []
        source = whole[0]
    if not source.is_constant or source is w:
        return None
    data = fold(source).astype(source.dtype.wide.numpy, copy=False)
    for view in reversed(views):
        perm = view.op.perm if isinstance(view.op, P.Transpose) else None
        data = data.reshape(E.hints(view.shape)) if perm is None else data.transpose(perm)
    return source, data.reshape(*E.hints(w.shape[:2]), -1)


def integers_for_panels(context: KernelContext, layer: Layer) -> tuple[Value, Array] | None:
    """As `integers_of` the weights, if the scales of a panel's columns lie together too.

    Those of blocks do not. Such weights stay as they are, and are read along their depth.
    """
    found = integers_of(layer.w)
    if found is None:
        return None
    groups, columns, *depth = layer.w.shape
    group, pair, *steps = P.axes_of((groups, columns // 2 + 1, *depth))
    context.supplied[found[0]] = lambda source, *_: E.var("integer", source.dtype)
    sample = context.load(layer.w, (group, 2 * pair + E.lane(2), *steps))
    del context.supplied[found[0]]
    return found if ir.is_dense(sample) else None


class CopiedPanels(Panels):
    """For activations, and weights that stay quantized: copies each panel to the thread's scratch,
    unless it can be read where it is."""

    def __init__(
        self, context: KernelContext, layer: Layer, format: OperandFormat, tile: Tile, tasks: Dim
    ) -> None:
        self._context, self._layer, self._format, self._tile = context, layer, format, tile
        self._columns, self._depth = layer.w.shape[1], layer.w.shape[-1]
        self._integers: tuple[Value, ir.Buffer] | None = None
        if (found := integers_for_panels(context, layer)) is not None:
            panels = in_panels(pad_axis(found[1], 1, tile.width), tile.width)
            self._integers = found[0], context.constant("weights", panels, layer.w)
        count = E.ceil_div(self._columns, tile.width) + 1
        group, panel, step = P.axes_of((layer.w.shape[0], count, layer.depth))
        sample = self._element(group, panel * tile.width + E.lane(tile.lanes), step)
        self._across = ir.is_dense(sample)
        """Whether neighbouring columns are neighbours in memory."""
        whole = isinstance(self._columns, int) and self._columns % tile.lanes == 0
        once = (E.as_expr(layer.rows) <= tile.rows) is E.TRUE
        self._readable = self._across and whole
        self._in_place = self._readable and (once or sample.op == "load")
        if not self._in_place:
            size = layer.depth * tile.width
            self._buffer, self._base = thread_scratch(context, "panel", format.w_type, size, tasks)
        bias = layer.biased[1]
        self._bias = None if bias is None else context.constant("bias", bias)

    def _element(self, group: Expr, column: Expr, step: Expr) -> Expr:
        context, w = self._context, self._layer.w
        index = (group, column, *E.unflatten(step, E.exprs(w.shape[2:])))
        if self._integers is None:
            return self._format.weight(context.load(w, index))
        (source, buffer), width = self._integers, self._tile.width
        panel = group * E.ceil_div(self._columns, width) + column // width
        held = ir.load(buffer, (panel * self._layer.depth + step) * width + column % width)
        context.supplied[source] = lambda *_: held.cast(source.dtype)
        element = context.load(w, index)
        del context.supplied[source]
        return self._format.weight(element)

    def select(self, group: Expr, column: Expr, width: int, once: Expr = E.FALSE) -> None:
        self._group, self._column = group, column
        if not self._in_place:
            with self._context.builder.when(~once if self._readable else E.TRUE):
                self._copy(group, column, width)

    def _copy(self, group: Expr, column: Expr, width: int) -> None:
        builder, lanes = self._context.builder, self._tile.lanes

        def put(step: Expr, columns: Expr, value: Expr) -> None:
            builder.store(self._buffer, self._base + step * self._tile.width + columns, value)

        if self._across:
            used = E.minimum(self._columns - column, width)
            with builder.loop("k", self._layer.depth) as k:
                if used.lo < width:
                    put(k, E.lane(width), E.const(0, self._format.w_type))
                vector_loop(
                    builder, "column", used, lanes,
                    lambda at: put(k, at, self._element(group, column + at, k)),
                )  # fmt: skip
            return
        taps = self._layer.taps
        with builder.loops("block", (width // lanes, taps)) as (block, tap):
            last = self._columns - 1
            places = [E.minimum(column + block * lanes + n, last) for n in range(lanes)]
            places = [builder.let("column", place, below=self._columns) for place in places]

            def move(at: Expr) -> None:
                steps = tap * self._depth + at
                lines = [builder.let("w", self._element(group, place, steps)) for place in places]
                if at.lanes == 1:
                    for n, line in enumerate(lines):
                        put(steps, block * lanes + n, line)
                    return
                padded = [ir.shuffle(ir.splat(line, at.lanes), [n % at.lanes for n in range(lanes)])
                          for line in lines]  # fmt: skip
                for n, line in enumerate(transposed(padded)[: at.lanes]):
                    put(steps - E.lane(at.lanes) + n, block * lanes + E.lane(lanes), line)

            vector_loop(builder, "k", self._depth, lanes, move)

    def load(self, step: Expr, columns: Expr, *, once: bool = False) -> Expr:
        if self._in_place or (once and self._readable):
            return self._format.words(self._element(self._group, self._column + columns, step))
        return self._format.words(
            ir.load(self._buffer, self._base + step * self._tile.width + columns)
        )

    def start(self, columns: Expr) -> Expr | None:
        if self._bias is None:
            return None
        at = self._column + columns
        return ir.load(self._bias, self._group * self._columns + at, at < self._columns)
