"""The input of a block product, prepared once for all the columns that a kernel multiplies it by.

Before, each column's sum computes its own input:

    for column, k: y[column] += round(norm(hidden)[k]) * w[column, k]

After, a work-group takes the row:

    totals = the norm's reductions of the row
    for block:                          # a few work-items each
        reach = max(abs(x[block]))
        data[block], units[block] = rint(x[block] * 127 / reach), reach / 127

For tensor cores that take halves, blocks are scaled in the same way, so that none overflows.
"""

from __future__ import annotations

from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I32, DType
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.blocks import Blocks, steps_per_unit
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.blocks.panels import step_of
from edgefuse.templates.gpu.rows import Rows, Team
from edgefuse.templates.links import feeds_input
from edgefuse.templates.rows import spans_row

_MOST_WRITTEN_OUT = 4
"""Turns of a work-item that are written without a loop, so that their loads can start early."""


def _point(norm: Group, row: Expr, position: Expr) -> P.Index:
    return (*E.unflatten(row, E.exprs(norm.domain[:-1])), position)


def accepts_norm(first: Group, second: Group, tensor: Value, target: Target) -> bool:
    """Whether `first` reduces just the rows that the block product `second` takes."""
    if not (isinstance(first.op, P.Reduce) and isinstance(second.op, P.BlockProduct)):
        return False
    shape, domain = second.anchors[0].inputs[0].shape, first.domain
    return (
        target.busy_items > 1
        and first.upstream is None
        and first.op.axes == (len(domain) - 1,)
        and all(anchor.output.dtype is F32 for anchor in first.anchors)
        and E.exprs(shape) == E.exprs((E.volume(domain[:-1]), domain[-1]))
        and spans_row(first, tensor)
        and feeds_input(first, second, tensor, _point(first, *P.axes_of(shape)))
    )


class Prepared:
    """One row in local memory, or all of them in scratch, where each step's rows lie together."""

    def __init__(
        self, context: KernelContext, blocks: Blocks, element: DType, *, is_local: bool
    ) -> None:
        self.context, self.blocks, self.element, self.is_local = context, blocks, element, is_local
        self.step = step_of(blocks)
        self.words = self.step * element.itemsize // 4
        """Of a step."""
        self._rows = 1 if is_local else blocks.rows
        is_scaled = blocks.rounds_input or element is F16
        self._span = blocks.block if blocks.rounds_input else self.step if is_scaled else 4
        """Elements that are prepared together."""
        dtype = F32 if element is F32 else I32
        self._data = self._memory("prepared", dtype, blocks.depth * element.itemsize // 4)
        self._units = self._memory("units", F32, blocks.depth // self._span) if is_scaled else None
        target, quads = context.target, self._span // 4
        in_step = target.has_shuffles and target.subgroup_size % quads == 0
        self._sharers = quads if in_step else 1
        """Work-items that share a span."""

    def _memory(self, stem: str, dtype: DType, count: int) -> ir.Buffer:
        if self.is_local:
            return self.context.builder.array(stem, dtype, count, "local")
        return self.context.scratch(stem, dtype, self._rows * count)

    def _entry(self, row: Expr, number: Expr) -> Expr:
        return number if self.is_local else number * self._rows + row

    def load(self, row: Expr, step: Expr, word: Expr) -> Expr:
        return ir.load(self._data, self._entry(row, step) * self.words + word)

    def unit(self, row: Expr, step: Expr) -> Expr:
        """What 1 stands for in a step."""
        if self._units is None:
            return E.const(1, F32)
        return ir.load(self._units, self._entry(row, step // (self._span // self.step)))

    def best_items(self) -> int:
        target, busy = self.context.target, self.blocks.depth // self._span * self._sharers
        wanted = max(1 << (busy - 1).bit_length(), target.subgroup_size)
        return min(wanted, 256, 1 << target.max_group_size.bit_length() - 1)

    def write(self, row: Expr, items: int) -> None:
        """By a whole work-group."""
        builder, read = self.context.builder, self._reader(row, items)
        count = self.blocks.depth // self._span * self._sharers
        turns, item = -(-count // items), ir.item_id(0, items)

        def take(number: Expr) -> None:
            inside = builder.let("share", E.minimum(number, count - 1), below=count)
            self._write_share(read, row, inside, number < count)

        if turns <= _MOST_WRITTEN_OUT:
            for first in range(0, count, items):
                take(item + first)
        else:
            with builder.loop("turn", turns, unroll=_MOST_WRITTEN_OUT) as turn:
                take(turn * items + item)

    def _reader(self, row: Expr, items: int) -> Callable[[Expr], Expr]:
        """Gives the row's quads by number."""
        context, norm = self.context, self.context.group.upstream
        results: dict[Value, Expr] = {}
        if norm is not None:
            rows = Rows(context, norm, [len(norm.domain) - 1], Team(items, 1, items, 4))
            results = rows.reduce(_point(norm, row, E.ZERO))

        def read(quad: Expr) -> Expr:
            position = quad * 4 + E.lane(4)
            if norm is not None and norm.result is not None:
                x = context.evaluate(norm, norm.result, _point(norm, row, position), results)
                context.supplied[norm.result] = lambda *_: x
            return context.builder.let(
                "x", ir.splat(context.load(self.blocks.x, (row, position)), 4)
            )

        return read

    def _write_share(
        self, read: Callable[[Expr], Expr], row: Expr, share: Expr, exists: Expr
    ) -> None:
        builder, quads = self.context.builder, self._span // 4 // self._sharers
        if self._units is None:
            self._store(row, share, read(share), exists)
            return
        reach = builder.register("reach", E.const(0, F32))
        with builder.loop("quad", quads) as n:
            x = read(share * quads + n)
            builder.assign(reach, E.maximum(reach, ir.fold_lanes("max", abs(x))))
        for distance in (1 << n for n in range(self._sharers.bit_length() - 1)):
            builder.assign(reach, E.maximum(reach, instructions.exchange(builder, reach, distance)))
        factor = builder.let("factor", steps_per_unit(reach))
        with builder.loop("quad", quads) as n:
            scaled = (x if quads == 1 else read(share * quads + n)) * factor
            if self.element is I8:
                rounded = E.unary("rint", scaled).cast(I8)
            else:  # Masking a quad of codes pairs its bytes in this order.
                rounded = ir.shuffle(scaled, [0, 2, 1, 3]).cast(F16)
            self._store(row, share * quads + n, rounded, exists)
        with builder.when(exists & (share % self._sharers).eq(0)):
            builder.store(self._units, self._entry(row, share // self._sharers), reach / 127)

    def _store(self, row: Expr, quad: Expr, x: Expr, exists: Expr) -> None:
        quads, words = self.step // 4, self.element.itemsize
        at = self._entry(row, quad // quads) * self.words + quad % quads * words
        with self.context.builder.when(exists):
            self.context.builder.store(
                self._data, at + E.lane(words), E.bitcast(x, self._data.dtype)
            )
