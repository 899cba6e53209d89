"""Reductions over rows: softmax, every norm, arg-max and global pooling.

Before, each step of a softmax passes over the whole tensor:

    for row, n: m[row] = max(m[row], x[row, n])
    for row, n: s[row] += exp(x[row, n] - m[row])
    for row, n: y[row, n] = exp(x[row, n] - m[row]) / s[row]

After, all the passes over one row follow each other, while the row is in the cache:

    for row:
        for n: m = max(m, x[row, n])
        for n: kept[n] = exp(x[row, n] - m); s += kept[n]
        for n: y[row, n] = kept[n] / s

On a CPU the vectors lie along the row if it is contiguous. If it is not, or is very short, they
lie across neighbouring rows. Short rows take each pass a few at a time, so that a core need not
wait for one row's result.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.fusion.expectation import expected
from edgefuse.fusion.inlining import operations
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.kernel.functions import exp_up_to_one
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import (
    contiguous_axes,
    count_tasks,
    shape_text,
    spread,
    sweep,
    task_loop,
    vector_loop,
)

SUM_RUN = 256
"""Terms of a long float sum that are added up apart, so that rounding errors do not pile up."""
_LONGEST_KEPT = 4096
_DEAR = 12
_BATCH = 8
_SHORT_ROW = 24
"""Steps of a pass."""


def spans_row(group: Group, value: Value) -> bool:
    """Whether a member has an element for each point of the domain, and not one for each row."""
    assert isinstance(group.op, P.Reduce)
    axes = P.axes_of(group.domain)
    return not {axes[n] for n in group.op.axes}.isdisjoint(E.variables(*group.members[value]))


def kind_of(anchor: Node) -> str:
    assert isinstance(anchor.op, P.Reduce)
    return anchor.op.kind


def passes_of(group: Group) -> list[list[Node]]:
    """The anchors, in runs that do not depend on one another."""
    passes: list[list[Node]] = [[]]
    for anchor in group.anchors:  # Only a member can depend on an earlier reduction.
        if passes[-1] and anchor.inputs[0] in group.members:
            passes.append([])
        passes[-1].append(anchor)
    return passes


def emit_rows(context: KernelContext) -> None:
    _Rows(context).emit()


class _Rows:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.group, self.domain = context, context.group, context.group.domain
        assert isinstance(self.group.op, P.Reduce)
        order = context.storage.order(self.group.anchors[0].inputs[0])
        self.order = [n for n in order if self.domain[n] != 1]
        self.axes = [n for n in self.order if n in self.group.op.axes]
        native = context.target.lanes
        if self._lie_along_rows():
            self.order = [n for n in self.order if n not in self.axes] + self.axes
        # Several vectors at a time hide the latency of the additions.
        self.along = self.across = 1
        self.inner: list[int] = []
        self.shape = self.group.anchors[0].output.shape
        if self.order[-1] not in self.axes:
            several = (
                not context.target.has_work_groups and E.hint(self.domain[self.order[-1]]) >= 32
            )
            self.across = min(4 * native, 32) if several else native
        elif not context.target.has_work_groups and self._are_short(native):
            self.across = native
        elif not context.target.has_work_groups:
            self.inner = self.axes[
                len(self.axes) - contiguous_axes(context, self.domain, self.axes, 4, self._probe) :
            ]
            length = expected(E.volume(self.domain[n] for n in self.inner))
            self.along = min(2 * native, 1 << max(length.bit_length() - 1, 0))
        self.length = E.volume(self.domain[n] for n in self.axes)
        self.passes = passes_of(self.group)
        self.spans_row = any(spans_row(self.group, y) for y in self.group.stored)
        self.batch = _BATCH if self._passes_wait() else 1
        self.kept: dict[Value, ir.Buffer] = {}
        self.slot, self.pitch = E.ZERO, 0
        """The present row's number in its batch, and how far apart the kept rows are."""
        if self.spans_row:
            self._keep(self.group.anchors[-1].inputs[0])

    def _passes_wait(self) -> bool:
        """Whether rows are so short that a pass would mostly wait for the result of the last."""
        is_short = isinstance(self.length, int) and self.length <= _SHORT_ROW * self.along
        are_many = E.hint(E.volume(self.shape)) >= _BATCH * self.context.options.threads
        return self.along > 1 and is_short and are_many and len(self.passes) + self.spans_row > 1

    def _lie_along_rows(self) -> bool:
        """Whether a plain reduction reads whole rows, although its input's order says otherwise.
        That is so for a transposed input of the model."""
        context, group = self.context, self.group
        if context.target.has_work_groups or not self.axes or self.order[-1] in self.axes:
            return False
        if any(spans_row(group, y) for y in group.stored) or len(group.anchors) > 1:
            return False
        point = list(P.axes_of(self.domain))
        point[self.axes[-1]] = E.lane(2)
        with context.dry_run():
            x = context.evaluate(group, group.anchors[0].inputs[0], tuple(point), {})
        return x.lanes > 1 and ir.is_dense(x)

    def _are_short(self, lanes: int) -> bool:
        """Whether rows would leave most of a vector idle, while their neighbours could fill one."""
        length = expected(E.volume(self.domain[n] for n in self.axes))
        others = [E.hint(self.domain[n]) for n in self.order if n not in self.axes]
        return 2 * length < lanes and bool(others) and others[-1] >= lanes

    def _probe(self, point: P.Index) -> None:
        results = {
            a.output: E.var(f"result{n}", a.output.dtype) for n, a in enumerate(self.group.anchors)
        }
        for anchor in self.group.anchors:
            self.context.builder.let(
                "x", self.context.evaluate(self.group, anchor.inputs[0], point, results)
            )
        self.context.store(point, results)

    def emit(self) -> None:
        context, builder = self.context, self.context.builder
        cost = (self.length * (2 + sum(map(operations, self.group.nodes)))) // self.along + 1
        if self.batch == 1:
            sweep(
                context,
                "rows",
                self.shape,
                self._row,
                order=self.order,
                lanes=self.across,
                cost=cost,
            )
            return
        count = E.volume(self.shape)
        batches = E.ceil_div(count, self.batch)
        tasks = count_tasks(context, count * cost, batches)
        with task_loop(builder, "batch", tasks, batches) as number:
            self._batch(number * self.batch, count)
        context.launch("rows", f"rows over {shape_text(self.shape)}, {self.batch} at once", [tasks])

    def _row(self, row: P.Index) -> None:
        results: dict[Value, Expr] = {}
        for anchors in self.passes:
            results.update(self._reduce(anchors, row, results))
        self._finish(row, results)

    def _batch(self, first: Expr, count: Dim) -> None:
        builder, origin = self.context.builder, [E.ZERO] * len(self.shape)
        others = [n for n in self.order if n not in self.axes]
        held: dict[Value, ir.Buffer] = {}
        for anchors in (*self.passes, None):
            with builder.loop("row", E.minimum(count - first, self.batch)) as self.slot:
                number = builder.let("row", first + self.slot, below=count)
                row = spread(origin, others, number, self.shape)
                known = {y: builder.let("result", ir.load(x, self.slot)) for y, x in held.items()}
                if anchors is None:
                    self._finish(row, known)
                for y, result in self._reduce(anchors, row, known).items() if anchors else ():
                    held[y] = builder.array("results", result.dtype, self.batch)
                    builder.store(held[y], self.slot, result)

    def _finish(self, row: P.Index, results: dict[Value, Expr]) -> None:
        context, group = self.context, self.group
        context.store(row, results, lambda y: not spans_row(group, y))

        def visit(point: P.Index) -> None:
            known = {x: ir.load(kept, self._place(point)) for x, kept in self.kept.items()}
            context.store(point, results | known, lambda y: spans_row(group, y))

        if self.spans_row:
            self._walk(row, visit)

    def _place(self, point: P.Index) -> Expr:
        """The position of a point in what is kept."""
        extents = E.exprs(self.domain[n] for n in self.axes)
        return self.slot * self.pitch + E.flatten([point[n] for n in self.axes], extents)

    def _keep(self, x: Value) -> None:
        """Gives room for a row of `x` if it is dear to compute again, as softmax's powers are."""
        if (
            self.along > 1
            and isinstance(self.length, int)
            and self.length <= _LONGEST_KEPT
            and x in self.group.members
            and x.node is not None
            and x.dtype.is_float
            and operations(x.node) >= _DEAR
        ):
            self.pitch = self.length + -self.length % self.along
            self.kept[x] = self.context.builder.array("kept", x.dtype, self.batch * self.pitch)

    def _walk(
        self,
        row: P.Index,
        visit: Callable[[P.Index], None],
        flush: Callable[[], None] | None = None,
    ) -> None:
        """Visits the row's points, and calls `flush` after every `SUM_RUN` visits or fewer."""
        builder, domain = self.context.builder, self.domain
        inner = self.inner or self.axes[-1:]
        outer = self.axes[: -len(inner)]
        length = E.as_expr(E.volume(domain[n] for n in inner))
        with builder.loops("line", [domain[n] for n in outer]) as lines:
            index = list(row)
            for axis, line in zip(outer, lines, strict=True):
                index[axis] = line

            def stretch(start: Expr, count: Expr) -> None:
                vector_loop(
                    builder,
                    "at",
                    count,
                    self.along,
                    lambda at: visit(spread(index, inner, start + at, domain)),
                )
                if flush:
                    flush()

            run = SUM_RUN * self.along
            if not flush or length.hi < run:
                stretch(E.ZERO, length)
            elif length.is_const:
                with builder.loop("run", length // run) as n:
                    stretch(n * run, E.const(run))
                stretch(length // run * run, length % run)
            else:
                with builder.loop("run", (length + run - 1) // run) as n:
                    stretch(n * run, builder.let("count", E.minimum(length - n * run, run)))

    def _term(self, x: Value, point: P.Index, results: dict[Value, Expr]) -> Expr:
        """A softmax's powers cannot overflow, which saves a fifth of their instructions."""
        context, first = self.context, self.group.anchors[0]
        term = context.evaluate(self.group, x, point, results)
        is_power = term.op == "exp" and term.dtype is F32 and not context.target.has_work_groups
        if not (is_power and results and (kind_of(first), first.output.dtype) == ("max", F32)):
            return term
        below = context.evaluate(self.group, first.inputs[0], point, {}) - results[first.output]
        return exp_up_to_one(below) if term.args[0] is below else term

    def _reduce(
        self, anchors: list[Node], row: P.Index, results: dict[Value, Expr]
    ) -> dict[Value, Expr]:
        """One pass over the row, for reductions that do not depend on one another."""
        builder = self.context.builder
        lanes = max([self.along, *(position.lanes for position in row)])
        terms = E.as_expr(E.volume(self.domain[n] for n in self.axes) // self.along).hi
        sums = [_Sum(builder, anchor, lanes, is_long=terms > 2 * SUM_RUN) for anchor in anchors]

        def visit(point: P.Index) -> None:
            used = max(position.lanes for position in point)
            for each in sums:
                term = self._term(each.x, point, results)
                if each.x in self.kept:
                    builder.store(self.kept[each.x], self._place(point), term)
                if used < lanes:  # The end of the row: the other lanes take the identity.
                    term = ir.extend(term, used, lanes, each.start)
                builder.assign(each.part, E.binary(each.kind, each.part, term))

        in_runs = [each for each in sums if each.part is not each.total]

        def flush() -> None:
            for each in in_runs:
                each.carry(builder)

        self._walk(row, visit, flush if in_runs else None)
        totals = [ir.fold_lanes(x.kind, x.total) if self.along > 1 else x.total for x in sums]
        return {a.output: builder.let("result", x) for a, x in zip(anchors, totals, strict=True)}


class _Sum:
    """The registers of one reduction. `part` takes the terms, and is `total` but for long sums."""

    def __init__(self, builder: Builder, anchor: Node, lanes: int, *, is_long: bool) -> None:
        assert isinstance(anchor.op, P.Reduce)
        self.kind, (self.x,) = anchor.op.kind, anchor.inputs
        self.start = E.identity(self.kind, self.x.dtype)
        self.total = self.part = builder.register("total", self.start, lanes)
        if is_long and self.kind == "add" and self.x.dtype.is_float:
            self.part = builder.register("part", self.start, lanes)

    def carry(self, builder: Builder) -> None:
        """Adds `part` to `total`, and leaves in it what rounding lost: Kahan's summation."""
        total = builder.let("total", self.total + self.part)
        lost = self.total - total + self.part
        builder.assign(self.part, E.select(abs(total) < math.inf, lost, 0))
        builder.assign(self.total, total)
