"""The right operand of a product, in panels: packed beforehand, or copied as the kernel runs."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.graph import Value
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.cpu.forms import Form
from edgefuse.templates.cpu.layer import Layer, is_dense, pad_axis, thread_scratch
from edgefuse.templates.cpu.tiles import Tile
from edgefuse.templates.site import Site, empty_aligned
from edgefuse.templates.sweep import vector_loop


class Weights(ABC):
    """The right operand, in panels as wide as a tile. `select` makes one current."""

    @abstractmethod
    def select(self, group: Expr, column: Expr, width: int) -> None: ...

    @abstractmethod
    def load(self, step: Expr, columns: Expr) -> Expr:
        """A vector of the panel's columns at one step of the sum, as the form's words."""

    @abstractmethod
    def start(self, columns: Expr) -> Expr | None:
        """What the sums of these columns start from."""

    def prefetch(self, step: Expr, steps: int, tile: Expr, tiles: int) -> None:
        """Fetches the share of the next panel that falls to these steps of one of `tiles`."""
        return


class Packed(Weights):
    """Constants as `[group][panel][step][column]`, with a word of the form at each place."""

    def __init__(
        self, site: Site, form: Form, words: Array, steps: int, start: Array | None, source: Value
    ) -> None:
        self._site, self._form, self._steps = site, form, steps
        self._columns = words[0].size // steps
        self._buffer = site.constant("weights", words, source)
        self._start = None if start is None else site.constant("bias", start)
        self._cold = words.nbytes > site.target.l2_bytes // 16

    def select(self, group: Expr, column: Expr, width: int) -> None:
        self._first, self._width = group * self._columns + column, width

    def load(self, step: Expr, columns: Expr) -> Expr:
        position = self._first * self._steps + step * self._width + columns
        return self._form.words(ir.load(self._buffer, position))

    def start(self, columns: Expr) -> Expr | None:
        return None if self._start is None else ir.load(self._start, self._first + columns)

    def prefetch(self, step: Expr, steps: int, tile: Expr, tiles: int) -> None:
        if self._cold:
            share, line = -(-self._width // tiles), 64 // self._buffer.dtype.itemsize
            following = (self._first + self._width) * self._steps
            for offset in range(0, share * steps, line):
                position = following + (tile * self._steps + step) * share + offset
                self._site.builder.prefetch(self._buffer, position)


def pack(site: Site, layer: Layer, form: Form, tile: Tile, run: int) -> Packed:
    """The layer's weights for sums that go `run` terms at a time. The last panel may be narrow."""
    data = form.weights(fold(layer.w)).reshape(*E.hints(layer.w.shape[:2]), -1, run)
    start = form.start(data, layer.biased[1])
    data = pad_axis(pad_axis(data, 3, form.pack), 1, tile.lanes)
    groups, columns = data.shape[:2]
    if form.dot:
        data = np.ascontiguousarray(data).view(f"i{4 << form.paired}")
    words = data.reshape(groups, columns, -1)
    steps, split = words.shape[2], columns // tile.width * tile.width
    packed = empty_aligned((groups, columns * steps), words.dtype)
    for part, place in (
        (words[:, :split], packed[:, : split * steps]),
        (words[:, split:], packed[:, split * steps :]),
    ):
        if part.size:
            panels = part.reshape(groups, -1, min(part.shape[1], tile.width), steps).swapaxes(2, 3)
            np.copyto(place.reshape(panels.shape), panels)
    start = None if start is None else pad_axis(start, 1, tile.lanes)
    return Packed(site, form, packed, steps, start, layer.w)


def transposed(vectors: list[Expr]) -> list[Expr]:
    """A square of lanes, mirrored in its diagonal."""
    count, half = len(vectors), len(vectors) // 2
    zips = [[n + side * count for n in range(at, at + half) for side in (0, 1)] for at in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [
            ir.shuffle(vectors[n], picks, vectors[n + half]) for n in range(half) for picks in zips
        ]
    return vectors


class Staged(Weights):
    """For activations, and weights that stay quantized: copies each panel to the thread's scratch,
    unless it can be read where it is."""

    def __init__(self, site: Site, layer: Layer, form: Form, tile: Tile, tasks: int) -> None:
        self._site, self._layer, self._form, self._tile = site, layer, form, tile
        self._columns, self._depth = layer.w.shape[1], layer.w.shape[-1]
        group, column, step = (
            E.coordinate(f"probe{n}", size)
            for n, size in enumerate(E.exprs((layer.w.shape[0], self._columns, layer.depth)))
        )
        sample = self._element(group, column // 2 + E.lane(2), step)
        self._across = is_dense(sample)
        """Whether neighbouring columns are neighbours in memory."""
        whole = E.as_expr(self._columns % tile.lanes) is E.ZERO and isinstance(self._columns, int)
        self._in_place = self._across and whole and sample.op == "load"
        if not self._in_place:
            size = layer.depth * tile.width
            self._buffer, self._base = thread_scratch(site, "panel", form.w_type, size, tasks)
        bias = layer.biased[1]
        self._bias = None if bias is None else site.constant("bias", bias)

    def _element(self, group: Expr, column: Expr, step: Expr) -> Expr:
        index = (group, column, *E.unflatten(step, E.exprs(self._layer.w.shape[2:])))
        return self._form.weight(self._site.load(self._layer.w, index))

    def select(self, group: Expr, column: Expr, width: int) -> None:
        self._group, self._column = group, column
        if self._in_place:
            return
        builder, lanes = self._site.builder, self._tile.lanes

        def put(step: Expr, columns: Expr, value: Expr) -> None:
            builder.store(self._buffer, self._base + step * self._tile.width + columns, value)

        if self._across:
            used = E.minimum(self._columns - column, width)
            with builder.loop("k", self._layer.depth) as k:
                if used.lo < width:
                    put(k, E.lane(width), E.const(0, self._form.w_type))
                vector_loop(
                    builder, "column", used, lanes,
                    lambda at: put(k, at, self._element(group, column + at, k)),
                )  # fmt: skip
            return
        taps = E.volume(self._layer.window.size)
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

    def load(self, step: Expr, columns: Expr) -> Expr:
        if self._in_place:
            return self._form.words(self._element(self._group, self._column + columns, step))
        return self._form.words(
            ir.load(self._buffer, self._base + step * self._tile.width + columns)
        )

    def start(self, columns: Expr) -> Expr | None:
        if self._bias is None:
            return None
        at = self._column + columns
        return ir.load(self._bias, self._group * self._columns + at, at < self._columns)
