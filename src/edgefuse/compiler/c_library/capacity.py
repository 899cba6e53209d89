"""How large a run's sizes can get, once the inputs' shapes and the caller's limit are known.

A run allocates nothing. So memory is reserved for the most that each size from data can be, and for
state that has grown to the limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from edgefuse import expr as E
from edgefuse.compiler.c_library.bounds import Bounds
from edgefuse.compiler.first_state import first_shapes
from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Checkpoint, Read, Variable, extent_key
from edgefuse.compiler.sizes import sizes_at
from edgefuse.expr import Expr

LIMIT = E.var("limit", bounds=(1, E.LARGEST_SYMBOL))
_BOUNDLESS = 1 << 31
"""Bytes from which memory that no input's shape calls for is not reserved unasked."""


class Capacity:
    def __init__(self, module: Module) -> None:
        self._schedule = schedule = module.schedule
        self._bounds = Bounds()
        self.most = self._bounds.most
        """A bound for a size, in terms of the inputs' shapes and `LIMIT`."""
        self.checks: dict[Expr, Expr] = {}
        """For each symbol that a run gives its value: whether that is within the reserve."""
        self.fed_back = [x for x in schedule.variables if x.before < len(schedule.feeds)]
        self.first_shapes = {
            x.before: first_shapes(schedule)[schedule.slots[x.before].name] for x in self.fed_back
        }
        """By slot."""
        self._memory = [
            *(math.prod(slot.shape, start=E.ONE) for slot in schedule.slots),
            *(x.nbytes for *_, work in module.programs() for x in work.tensors if x.lifetime),
        ]
        self._typical = {
            x: E.const(n) for x, n in sizes_at(schedule, schedule.typical).items() if E.is_symbol(x)
        }
        self.needs_limit = any(map(self.changing_axes, self.fed_back))
        self._bound_state()
        for stage in schedule.stages:
            if isinstance(stage, Read):
                self._bound_data(stage.then)

    def changing_axes(self, variable: Variable) -> list[int]:
        before, after = (self._schedule.slots[n].shape for n in (variable.before, variable.after))
        return [n for n, (old, new) in enumerate(zip(before, after, strict=True)) if old is not new]

    def fits(self, variable: Variable, shape: Sequence[Expr]) -> Expr:
        """Whether a value of this shape fits in `room`."""
        axes = self.changing_axes(variable)
        return reduce(Expr.__and__, [shape[n] <= LIMIT for n in axes], E.TRUE)

    def room(self, variable: Variable) -> Expr:
        """Bytes for all of a variable's values."""
        slot, axes = self._schedule.slots[variable.before], self.changing_axes(variable)
        extents = (LIMIT if n in axes else self.most(x) for n, x in enumerate(slot.shape))
        return math.prod(extents, start=E.const(slot.dtype.itemsize))

    def _bound_state(self) -> None:
        slots, first = self._schedule.slots, dict[str, Expr]()
        changing = set[Expr]()
        for variable in self.fed_back:
            for axis, size in enumerate(self.first_shapes[variable.before]):
                first[extent_key(variable.before, axis)] = size
            shape = slots[variable.before].shape
            changing.update(E.variables(*(shape[n] for n in self.changing_axes(variable))))
        for symbol, key in self._schedule.entry.symbols:
            if key in first and symbol in changing:
                self._limit(symbol, LIMIT)
            elif key in first:
                self._bounds.ranges[symbol] = first[key], first[key]
                self.checks[symbol] = symbol.eq(first[key])

    def _bound_data(self, checkpoint: Checkpoint) -> None:
        """The limit spares a number that memory hardly depends on, such as the end of a slice."""
        later = {symbol for symbol, _ in checkpoint.symbols}
        for symbol, _ in checkpoint.symbols:
            stated = [
                x for x in _stated_bounds(symbol, checkpoint) if later.isdisjoint(E.variables(x))
            ]
            later.remove(symbol)
            typical = (E.substitute(x, self._typical).hi for x in stated)
            largest = min([symbol.hi, *typical])
            is_boundless = self._bytes_with(symbol, largest) >= _BOUNDLESS
            self.needs_limit |= is_boundless
            most = reduce(E.minimum, map(self.most, stated), E.const(symbol.hi))
            is_count = is_boundless or largest < E.LARGEST_SYMBOL
            self._limit(symbol, E.minimum(most, LIMIT) if is_count else most)

    def _limit(self, symbol: Expr, most: Expr) -> None:
        self._bounds.ranges[symbol] = E.const(symbol.lo), E.maximum(most, symbol.lo)
        self.checks[symbol] = symbol <= most

    def _bytes_with(self, symbol: Expr, largest: int) -> float:
        """How much a tensor can grow by through this symbol alone, the others being typical."""
        ranges = {x: (size, size) for x, size in self._typical.items()}
        usual, widest = Bounds(ranges), Bounds({**ranges, symbol: E.exprs((symbol.lo, largest))})  # type: ignore[dict-item]
        return float(max(widest.most(x).hi - usual.most(x).hi for x in self._memory))


def _stated_bounds(symbol: Expr, checkpoint: Checkpoint) -> Iterator[Expr]:
    """The `x` of each guard that says `symbol <= x`."""
    for guard in checkpoint.guards:
        if guard.op == "lt" and guard.args[0].dtype is symbol.dtype:
            slack = guard.args[1] - guard.args[0] - 1
            if E.terms_of(slack)[0].get(symbol) == -1:
                yield slack + symbol
