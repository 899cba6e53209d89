"""Reductions in which several work-items share each row: softmax, norms and global pools.

Before, one work-item walks a whole row, and a few rows leave most of the GPU idle:

    for row:                            # work-items
        for n: total += x[row, n]

After, a *team* of work-items takes the row's elements in turn, and then combines its totals:

    for row, member in 0:32:            # work-items
        for n in range(member, length, 32): total += x[row, n]
        total = the sum of the team's totals, through shuffles or local memory

A few very long rows are shared among work-groups too. Each reduction is then a launch of its own,
which leaves partial totals in scratch for the next. Where the sizes are symbols, the program holds
both forms, and the sizes of each run pick one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates import rows as plain
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.grid import chosen, place_group, typical, unrolled
from edgefuse.templates.gpu.hoisting import loading_first
from edgefuse.templates.gpu.operands import common_width
from edgefuse.templates.rows import SUM_RUN, spans_row
from edgefuse.templates.sweep import shape_text, spread

_HELD = 16
"""Elements of a row that a work-item keeps in registers from one pass to the next. It keeps twice
as many where work-groups are larger than usual, which they are only if there are few."""
_USUAL_ITEMS = 256
_FAN_IN = 16
_FEWEST_EACH = 8
"""Elements of a short row for each work-item, when there are rows enough to fill the device."""
_FEWEST_TURNS, _FEWEST_PARTS = 8, 4
"""Below these, splitting a row among work-groups does not pay for its launches."""
_MOST_TURNS = 64
"""Beyond this, a row that leaves most of the device idle has outgrown its typical team."""


@dataclass(frozen=True)
class Team:
    """Work-items that share a row. They lie `stride` apart in a work-group of `items`."""

    size: int
    stride: int
    items: int
    lanes: int
    """Of the vectors that each takes along the row."""
    parts: Dim = 1
    """Teams, each in a work-group of its own, that share the row."""
    part: Expr = E.ZERO

    @property
    def member(self) -> Expr:
        return ir.item_id(0, self.items) // self.stride % self.size


class Rows:
    """The tile function: one row of a group of reductions."""

    def __init__(
        self,
        context: KernelContext,
        group: Group,
        axes: Sequence[int],
        team: Team,
        prepare: Callable[[P.Index], None] = lambda point: None,
    ) -> None:
        """`prepare` is told of each point before anything is evaluated there."""
        self.context, self.group, self.axes, self.team, self.prepare = (
            context,
            group,
            axes,
            team,
            prepare,
        )
        self.units = E.volume(group.domain[n] for n in axes) // team.lanes
        self.turns = E.ceil_div(self.units, team.size * team.parts)
        self._held: list[tuple[Expr, Expr]] = []
        if isinstance(self.turns, int) and self.turns * team.lanes <= _HELD * (
            1 + (team.items > _USUAL_ITEMS)
        ):
            self._held = [self._unit(E.const(turn)) for turn in range(self.turns)]

    def _unit(self, turn: Expr) -> tuple[Expr, Expr]:
        """This member's position at a turn, moved into the row, and whether it was inside."""
        unit = (turn * self.team.parts + self.team.part) * self.team.size + self.team.member
        inside = self.context.builder.let("unit", E.minimum(unit, self.units - 1), below=self.units)
        return inside * self.team.lanes + E.lane(self.team.lanes), unit < self.units

    def walk(
        self,
        row: P.Index,
        visit: Callable[[P.Index, Expr], None],
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        """Visits this member's points, saying of each whether it counts."""

        def at(position: Expr, counts: Expr) -> None:
            point = spread(list(row), self.axes, position, self.group.domain)
            self.prepare(point)
            visit(point, counts)

        if self._held:
            for unit in self._held:
                at(*unit)
            flush()
            return
        builder = self.context.builder
        runs = E.ceil_div(self.turns, SUM_RUN)
        with builder.loop("run", runs) as run:
            with builder.loop(
                "turn", E.minimum(self.turns - run * SUM_RUN, SUM_RUN), unroll=4
            ) as turn:
                at(*self._unit(run * SUM_RUN + turn))
            flush()

    def reduce(self, row: P.Index) -> dict[Value, Expr]:
        """The anchors' outputs, known to every member."""
        results: dict[Value, Expr] = {}
        for anchor in self.group.anchors:
            results[anchor.output] = self.total(anchor, row, results)
        return results

    def total(self, anchor: Node, row: P.Index, results: dict[Value, Expr]) -> Expr:
        """One anchor's reduction of the team's part of the row, given the earlier ones' results."""
        assert isinstance(anchor.op, P.Reduce)
        builder, kind, (x,) = self.context.builder, anchor.op.kind, anchor.inputs
        start, across = E.identity(kind, x.dtype), max(at.lanes for at in row)
        total, part = (builder.register(stem, start, across) for stem in ("total", "part"))

        def visit(point: P.Index, counts: Expr) -> None:
            term = self.context.evaluate(self.group, x, point, results)
            if self.team.lanes > 1:
                term = ir.fold_lanes(kind, ir.splat(term, self.team.lanes))
            builder.assign(part, E.binary(kind, part, E.select(counts, term, start)))

        def flush() -> None:
            builder.assign(total, E.binary(kind, total, part))
            builder.assign(part, start)

        self.walk(row, visit, flush)
        return self.share(kind, total)

    def share(self, kind: str, total: Expr) -> Expr:
        """Combines the members' totals."""
        builder, team, done = self.context.builder, self.team, 1
        target = self.context.target
        if target.has_shuffles and team.stride == total.lanes == 1 and total.dtype in (F32, I32):
            while done < min(team.size, target.subgroup_size):
                other = instructions.exchange(builder, total, done)
                builder.assign(total, E.binary(kind, total, other))
                done *= 2
        item, lanes = ir.item_id(0, team.items), total.lanes
        while done < team.size:
            # Each run of `done` members agrees on its total. Make that so of longer runs.
            count = min(team.size // done, _FAN_IN)
            shared = builder.array("totals", total.dtype, team.items * lanes, "local")
            builder.store(shared, item * lanes + E.lane(lanes), total)
            builder.barrier()
            builder.assign(total, E.identity(kind, total.dtype))
            first = item - team.member // done % count * done * team.stride
            with unrolled(self.context, "member", count) as n:
                other = ir.load(shared, (first + n * done * team.stride) * lanes + E.lane(lanes))
                builder.assign(total, E.binary(kind, total, other))
            done *= count
        return builder.let("result", total)

    def store(self, row: P.Index, exists: Expr, results: dict[Value, Expr]) -> None:
        context, group = self.context, self.group
        with context.builder.when(exists & (self.team.member + self.team.part).eq(0)):
            context.store(row, results, lambda y: not spans_row(group, y))

        def visit(point: P.Index, counts: Expr) -> None:
            with context.builder.when(exists & counts):
                context.store(point, results, lambda y: spans_row(group, y))

        if any(spans_row(group, y) for y in group.stored):
            self.walk(row, visit)


def _power_below(n: float) -> int:
    return 1 << max(int(n).bit_length() - 1, 0)


def emit_rows(context: KernelContext) -> None:
    if context.target.busy_items == 1:
        plain.emit_rows(context)
        return
    kernels = _Kernels(context)
    teams = kernels.typical_teams()
    # The tuner compares what its candidates write, so they all have the same scratch.
    team, outgrown = chosen(context, teams), kernels.outgrow(teams[0])
    with context.only_when(~outgrown):
        if team.size == 1:
            plain.emit_rows(context)
        else:
            kernels.emit(team)
    if outgrown is not E.FALSE:
        with context.only_when(outgrown):
            kernels.emit(kernels.largest_team())


class _Kernels:
    """One kernel or, for rows in several parts, one for each reduction and then one that stores."""

    def __init__(self, context: KernelContext) -> None:
        group, target, self.context = context.group, context.target, context
        assert isinstance(group.op, P.Reduce)
        domain = group.domain
        order = [n for n in context.storage.order(group.anchors[0].inputs[0]) if domain[n] != 1]
        self.axes, self.kept = (
            [n for n in order if (n in group.op.axes) == side] for side in (True, False)
        )
        self.along = order[-1] in self.axes
        self.wanted = target.compute_units * target.busy_items
        width = common_width(domain[order[-1]], 4)
        itemsizes = sum(anchor.output.dtype.itemsize for anchor in group.anchors)
        if not self.along and (itemsizes > 4 or typical(E.volume(domain)) < 16 * self.wanted):
            width = 1
        self.lanes, self.across = (width, 1) if self.along else (1, width)
        self.rows = E.volume(domain[n] for n in self.kept) // self.across
        self.units = E.volume(domain[n] for n in self.axes) // self.lanes
        room = target.local_memory_bytes // (2 * itemsizes * self.across)
        self.most_items = _power_below(min(target.max_group_size, _USUAL_ITEMS, room))
        self.side = 1 if self.along else min(8, _power_below(typical(self.rows)), self.most_items)
        """Rows that neighbouring work-items take, where those lie next to each other."""
        items = _power_below(min(target.max_group_size, 2 * _USUAL_ITEMS, room))
        if isinstance(self.rows, int) and isinstance(self.units, int) and items > _USUAL_ITEMS:
            # A few rows are quickest in large work-groups that hold them whole.
            held = items * _HELD // max(self.units * self.lanes * self.across, 1)
            side = min(self.side, _power_below(held // 2))
            fits = self.units * self.lanes * self.across <= items * (2 * _HELD if self.along else 4)
            if fits and len(group.anchors) > 1 and self.rows <= side * target.compute_units // 2:
                self.most_items, self.side = items, side

    def typical_teams(self) -> list[Team]:
        """From the one that should be fastest."""
        target, rows, units = self.context.target, typical(self.rows), typical(self.units)
        filled = 1 << ((units * self.lanes - 1) // _FEWEST_EACH).bit_length()
        neighbours = min(target.subgroup_size, filled) * (self.along and target.fast_local_memory)
        limit = min(self.most_items // self.side, _power_below(units // (1 if self.along else 2)))
        size = min(_power_below(max(self.wanted // rows, neighbours)), limit)
        # Rows too few to fill the device, and long, are shared among work-groups as well.
        parts = E.hint(self._parts(size))
        if parts >= _FEWEST_PARTS and units >= size * _FEWEST_TURNS * _FEWEST_PARTS * 2:
            return [self._team(size, parts)]
        others = (size // 2, size * 2, size // 4, size * 4, size // 8) if size > 1 else ()
        return [self._team(n, 1) for n in (size, *(n for n in others if 2 <= n <= limit))]

    def outgrow(self, team: Team) -> Expr:
        """Whether the rows are far longer or fewer than those that `team` was chosen for."""
        if isinstance(self.rows * self.units, int):
            return E.FALSE
        members, (rows, units) = team.size * team.parts, E.exprs((self.rows, self.units))
        return (units > _MOST_TURNS * members) & (rows <= self.wanted // (_FEWEST_PARTS * members))

    def largest_team(self) -> Team:
        size = self.most_items // self.side
        return self._team(size, self._parts(size))

    def _parts(self, size: int) -> Dim:
        idle = self.wanted // size // E.larger(self.rows, 1)
        return E.larger(E.smaller(E.smaller(idle, self.units // (size * _FEWEST_TURNS)), size), 1)

    def _team(self, size: int, parts: Dim) -> Team:
        items = max(size * self.side, min(64, self.most_items))
        return Team(size, 1 if self.along else items // size, items, self.lanes, parts)

    def emit(self, team: Team) -> None:
        partials: dict[Node, ir.Buffer] = {}
        if team.parts != 1:
            for anchor in self.context.group.anchors:
                self._kernel(team, partials, anchor)
        self._kernel(team, partials, None)

    def _kernel(self, team: Team, partials: dict[Node, ir.Buffer], pending: Node | None) -> None:
        """Adds the `pending` reduction to `partials` or, if there is none, stores the results."""
        context, turns = self.context, E.ceil_div(self.units, team.size)
        is_short = isinstance(turns, int) and turns * self.lanes * self.across <= _HELD
        loads_first = is_short and team.parts == 1 and context.target.fast_local_memory
        with loading_first(context) if loads_first else nullcontext():
            grid = self._body(team, partials, pending)
        members = team.size * team.parts if isinstance(team.parts, int) else f"{team.size} or more"
        comment = f"rows of {shape_text(context.group.domain)}, {members} work-items each"
        context.launch("rows", comment, grid, [team.items])

    def _body(
        self, team: Team, partials: dict[Node, ir.Buffer], pending: Node | None
    ) -> list[Expr]:
        """Gives the grid."""
        context, rows, across = self.context, self.rows, self.across
        domain, count = context.group.domain, team.items // team.size
        (first, part), grid = place_group(context, (E.ceil_div(rows, count), team.parts))
        item = ir.item_id(0, team.items)
        number = first * count + (item // team.size if team.stride == 1 else item % count)
        inside = context.builder.let("row", E.minimum(number, rows - 1), below=rows)
        row = spread([E.ZERO] * len(domain), self.kept, inside * across + E.lane(across), domain)
        template = Rows(context, context.group, self.axes, replace(team, part=part))

        def place(part: Expr) -> Expr:
            return (part * rows + inside) * across + E.lane(across)

        results = template.reduce(row) if team.parts == 1 else {}
        for anchor, totals in partials.items():
            assert isinstance(anchor.op, P.Reduce)
            has_one, start = team.member < team.parts, E.identity(anchor.op.kind, totals.dtype)
            partial = E.select(has_one, ir.load(totals, place(team.member), has_one), start)
            total = context.builder.register("total", partial, across)
            results[anchor.output] = template.share(anchor.op.kind, total)
        if pending is None:
            template.store(row, number < rows, results)
        else:
            total = template.total(pending, row, results)
            partials[pending] = context.scratch("parts", total.dtype, team.parts * rows * across)
            with context.builder.when((number < rows) & team.member.eq(0)):
                context.builder.store(partials[pending], place(part), total)
        return grid
