"""Follows a kernel's indices for a few work-groups: how often each loop's body runs, and how many
cache lines each access touches. Data is never computed, and reads as zero."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, INDEX
from edgefuse.expr.evaluate import apply_numpy
from edgefuse.kernel import ir
from edgefuse.printers.c_lanes import LaneSplitter

LINE_BYTES = 64
_SAMPLES = 3
"""Of work-groups, and of the turns of each loop."""


@dataclass
class Trace:
    """Each figure is a mean over subgroups."""

    accesses: float = 0
    lines: float = 0
    products: float = 0
    turns: Counter = field(default_factory=Counter)
    """By a loop's path, which is the names of the loops around it and then its own."""


def trace(kernel, target, sizes, groups, subgroup_size):
    return _Tracer(kernel, target, sizes, groups, subgroup_size).trace


def _spread(count):
    samples = min(count, _SAMPLES)
    return [(2 * n + 1) * count // (2 * samples) for n in range(samples)]


def _bytes(values):
    return sum(x.lanes * x.dtype.itemsize for x in values)


class _Tracer:
    def __init__(self, kernel, target, sizes, groups, subgroup_size):
        self.trace, self.split, self.sizes = Trace(), LaneSplitter(target), sizes
        self.width = min(subgroup_size, kernel.block[0])
        items = np.arange(kernel.block[0] // self.width * self.width)
        group, item = np.meshgrid(_spread(groups), items, indexing="ij")
        self.named = {"group0": group.ravel(), "item0": item.ravel()}
        self.split.scalars(ir.statements(kernel.body))
        self._block(kernel.body, (), 1, np.ones(group.size, bool), {})

    def _value(self, root, known):
        for x in E.postorder([root], known):
            if x.is_const:
                known[x] = x.dtype.numpy.type(x.value) if x.dtype in (INDEX, BOOL) else 0
            elif x.op in ("var", "register"):
                name = x.attr[0] if x.op == "var" else x.attr
                known[x] = self.sizes.get(x, self.named.get(name, 0))
            elif x.op != "load" and all(y.dtype in (INDEX, BOOL) for y in (x, *x.args)):
                known[x] = apply_numpy(x.op, x.dtype, x.attr, [known[y] for y in x.args])
            else:
                known[x] = np.True_ if x.dtype is BOOL else 0
        return known[root]

    def _scalar(self, x):
        return self._value(self.split(x)[0], {})

    def _access(self, buffer, index, unit, offset, active, weight):
        if buffer.space != "private":
            address = self._value(index, {}) * unit + offset
            lines = np.where(active, address // LINE_BYTES, -(1 << 40)).reshape(-1, self.width)
            touched = [len(set(row[row > -(1 << 40)])) for row in lines]
            self.trace.accesses += weight
            self.trace.lines += weight * np.mean(touched)

    def _evaluate(self, roots, weight, active, seen):
        for x in E.postorder(roots, seen):
            if x.op == "load":
                unit, offset = (y.value for y in x.args[2:])
                valid = active & self._value(x.args[1], {})
                self._access(x.attr, x.args[0], unit, offset * _bytes([x]), valid, weight)
            self.trace.products += weight * (x.op in ("fma", "dot", "half_fma"))
            if not ir.changes(x):
                seen[x] = None

    def _block(self, block, path, weight, active, seen):
        """`seen` has the expressions that are in scope, and so are not computed again."""
        seen = dict(seen)
        for statement in block:
            if isinstance(statement, ir.Store):
                for access in self.split.stores(statement):
                    self._evaluate(access.values, weight, active, seen)
                    place = (
                        access.index,
                        access.unit.itemsize,
                        access.offset * _bytes(access.values),
                    )
                    self._access(statement.buffer, *place, active, weight)
                continue
            lanes = [lane for x in ir.expressions(statement) for lane in self.split(x)]
            self._evaluate(lanes, weight, active, seen)
            match statement:
                case ir.Let(name, value) if name.dtype in (INDEX, BOOL) and name.lanes == 1:
                    self.named[name.attr[0]] = self._scalar(value)
                case ir.Declare(name, value) | ir.Assign(name, value) if name.dtype is INDEX:
                    self.named[name.attr] = self._scalar(value)
                case ir.For():
                    self._loop(statement, path, weight, active, seen)
                case ir.While(_, body):
                    self._block(body, path, weight, active, seen)
                case ir.If(condition, body, otherwise):
                    holds = np.asarray(self._scalar(condition), bool)
                    self._block(body, path, weight, active & holds, seen)
                    self._block(otherwise, path, weight, active & ~holds, seen)

    def _loop(self, loop, path, weight, active, seen):
        start, stop = self._scalar(loop.start), self._scalar(loop.stop)
        count = max(int(np.max(-((start - stop) // loop.step))), 0)
        path = (*path, loop.name.attr[0])
        self.trace.turns[path] += weight * count
        for turn in (sample := _spread(count)):
            self.named[path[-1]] = position = start + turn * loop.step
            share = weight * count / len(sample)
            self._block(loop.body, path, share, active & (position < stop), seen)
