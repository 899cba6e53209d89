"""Turns fused groups into a Program: prints their kernels, and records tensors and lifetimes."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from edgefuse import expr as E
from edgefuse import fusion, progress, templates
from edgefuse.compiler.garbage import collect_recent_cycles, paused_collector
from edgefuse.compiler.observer import Observer
from edgefuse.compiler.work import count_work
from edgefuse.dtypes import Array, dtype_of
from edgefuse.fusion import Group, Storage
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.kernel.arguments import with_folded_grid, with_grid_check, with_size_arguments
from edgefuse.kernel.legalize import legalize
from edgefuse.memory.planner import plan_arena
from edgefuse.options import Options
from edgefuse.printers import print_kernel
from edgefuse.program import (
    Code,
    GroupRecord,
    Launch,
    Loop,
    Program,
    Role,
    Step,
    TensorRecord,
    leaves,
)
from edgefuse.target import Target
from edgefuse.templates.context import Backing, KernelContext, Packed

_UNNAMED = "unnamed_kernel"


def assemble(storage: Storage, target: Target, options: Options, observer: Observer) -> Program:
    with paused_collector():
        return _Assembler(storage, target, options, observer).program()


def _name(value: Value | None) -> str:
    """The tensor's name in the model or, for one of our own, that of what it was made from."""
    while value is not None and not value.name and value.is_constant and value.inputs:
        value = value.inputs[0]
    if value is None or value.name:
        return "" if value is None else value.name
    return f"{value.node.origin[-1]}:" if value.node and value.node.origin else ""


def _printed(kernel: ir.Kernel, target: Target) -> Code:
    """It is named after its source, so kernels that are printed alike share one compilation."""
    code = print_kernel(replace(legalize(kernel, target), name=_UNNAMED), target)
    name = f"{kernel.name}_{hashlib.sha256(code.source.encode()).hexdigest()[:10]}"
    return replace(code, name=name, source=code.source.replace(_UNNAMED, name))


class _Assembler:
    def __init__(
        self, storage: Storage, target: Target, options: Options, observer: Observer
    ) -> None:
        self.storage, self.fused = storage, storage.fused
        self.target, self.options, self.observer = target, options, observer
        self.count = sum(1 for _ in leaves(self.fused.steps))
        self.codes: dict[Code, int] = {}
        self.tensors: list[TensorRecord] = []
        self.ids: dict[Backing, int] = {}
        self.constants: dict[int, Array] = {}
        self.digests: dict[int, str] = {}
        self.lengths: list[int] = []
        """Of each tensor, at the typical sizes."""
        self.groups: list[GroupRecord] = []
        self.lifetimes: dict[int, tuple[int, int]] = {}
        self.conditions: dict[E.Expr, None] = {}
        self.loops: list[tuple[int, int]] = []
        self.handed: dict[Group, object] = {}

    def program(self) -> Program:
        inputs, outputs = (
            tuple(self._value(x, "user") for x in values)
            for values in (self.fused.inputs, self.fused.outputs)
        )
        steps = self._steps(self.fused.steps)
        self._outlive_loops()
        for node in self.fused.nodes:
            for y in node.outputs:
                if (
                    y not in self.ids
                    and not y.is_constant
                    and (y.name or y in self.fused.in_memory)
                ):
                    self._describe(y)
        tensors = tuple(
            replace(t, lifetime=self.lifetimes.get(n if t.parent is None else t.parent))
            for n, t in enumerate(self.tensors)
        )
        codes, groups, conditions = tuple(self.codes), tuple(self.groups), tuple(self.conditions)
        offsets = plan_arena(tensors, self.lengths, self.target.max_allocation)
        ports = inputs, outputs
        return Program(
            codes, steps, tensors, groups, self.constants, *ports, conditions, offsets, self.digests
        )

    def _add(self, backing: Backing, record: TensorRecord, nbytes: E.Dim) -> int:
        self.lengths.append(E.hint(nbytes))
        self.ids[backing] = len(self.tensors)
        self.tensors.append(replace(record, name=record.name or f"t{len(self.tensors)}"))
        return self.ids[backing]

    def _value(self, x: Value, role: Role) -> int:
        dtype = self.storage.dtype(x)
        nbytes = x.size * dtype.itemsize
        record = TensorRecord(_name(x), role, dtype, E.exprs(x.shape), E.as_expr(nbytes))
        return self._add(x, record, nbytes)

    def _describe(self, y: Value) -> None:
        """Records a tensor that has no memory of its own."""
        if y not in self.fused.in_memory:
            self._value(y, "virtual")
        elif (root := self.fused.root(y)) in self.ids:
            parent = self.ids[root]
            _, position = self.storage.address(
                y, (E.ZERO,) * y.ndim, lambda x, *_: E.const(0, x.dtype)
            )
            n = self._value(y, self.tensors[parent].role)
            start = position * self.tensors[n].dtype.itemsize
            self.tensors[n] = replace(self.tensors[n], parent=parent, start=start)

    def _tensor(self, backing: Backing) -> int:
        if backing not in self.ids:
            if isinstance(backing, Value):
                self._value(backing, "auxiliary")
            elif isinstance(backing, Packed):
                data = backing.data
                shape, nbytes = E.exprs(data.shape), E.const(data.nbytes)
                record = TensorRecord(
                    _name(backing.source), "constant", dtype_of(data.dtype), shape, nbytes
                )
                n = self._add(backing, record, data.nbytes)
                self.digests[n], self.constants[n] = self.observer.weights.keep(data)
            else:
                count, dtype = E.as_expr(backing.count), backing.dtype
                name = f"{backing.stem}:{len(self.groups)}"
                record = TensorRecord(name, "auxiliary", dtype, (count,), count * dtype.itemsize)
                self._add(backing, record, backing.count * dtype.itemsize)
        n, now = self.ids[backing], len(self.groups)
        self.lifetimes[n] = (self.lifetimes.get(n, (now, now))[0], now)
        return n

    def _steps(self, steps: Sequence[fusion.Step]) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                first = len(self.groups)
                flag = (
                    None
                    if step.condition is None
                    else self._tensor(self.fused.root(step.condition))
                )
                body = self._steps(step.steps)
                self.loops.append((first, len(self.groups) - 1))
                result.append(
                    Loop(body, None if step.count is None else E.as_expr(step.count), flag)
                )
            elif any(E.as_expr(y.size) is not E.ZERO for y in step.stored):
                result += self._group(step)
                collect_recent_cycles()
        return tuple(result)

    def _outlive_loops(self) -> None:
        """A tensor that crosses into or out of a loop is alive for all of it."""
        for start, end in self.loops:
            for n, (first, last) in self.lifetimes.items():
                if first <= end and last >= start and (first < start or last > end):
                    self.lifetimes[n] = (min(first, start), max(last, end))

    def _group(self, group: Group) -> list[Launch]:
        choices, position = self.options.choices, len(self.groups)
        choice = choices[position] if position < len(choices) else 0
        room = self.fused.room((*group.reads, *group.stored))
        context = KernelContext(
            group, self.storage, self.target, self.options, choice, room, self.handed
        )
        progress.report("compiling", position, self.count)
        templates.emit(context)
        self.conditions.update(dict.fromkeys(context.conditions))
        has_work = reduce(operator.or_, [E.as_expr(y.size) > 0 for y in group.stored])
        launches = [self._launch(kernel, context, has_work) for kernel in context.kernels]
        nodes = [node for part in group.chain() for node in part.nodes]
        wholes = [
            self.fused.sub_tensors[y].parent.node
            for y in group.stored
            if y in self.fused.sub_tensors
        ]
        nodes += [node for node in wholes if node and isinstance(node.op, P.Concat | P.Update)]
        origins = tuple(dict.fromkeys(name for node in nodes for name in node.origin))
        used = {t for launch in launches for t in launch.tensors}
        name = "+".join(dict.fromkeys(kernel.name for kernel in context.kernels))
        buffers = [buffer for kernel in context.kernels for buffer in kernel.parameters]
        writes = {self.ids[context.backing[buffer]] for buffer in buffers if buffer.writable}
        packed = {x for x in map(context.backing.get, buffers) if isinstance(x, Packed)}
        work = count_work(group, self.storage, packed, context.kernels)
        self.groups.append(
            GroupRecord(name, origins, *work, tuple(sorted(used - writes)), tuple(sorted(writes)))
        )
        # Keys would keep every packed array alive, even those that an equal one has replaced.
        for backing in context.backing.values():
            if isinstance(backing, Packed):
                self.ids.pop(backing, None)
        return launches

    def _launch(self, kernel: ir.Kernel, context: KernelContext, has_work: E.Expr) -> Launch:
        kernel, sizes = with_size_arguments(kernel)
        grid = E.select(has_work, kernel.grid[0], 0), *kernel.grid[1:]
        is_steady = kernel.groups.is_const or kernel.has_few_grids
        may_overrun = self.target.records_grids and not is_steady
        row = self.target.longest_grid
        is_too_long = 0 < row < kernel.groups.hi
        if may_overrun or is_too_long:
            kernel, sizes = with_grid_check(kernel), (*sizes, grid[0])
        if is_too_long:
            kernel = with_folded_grid(kernel, row)
            grid = E.minimum(grid[0], row), (grid[0] + row - 1) // row
        tensors = tuple(self._tensor(context.backing[buffer]) for buffer in kernel.parameters)
        return Launch(self._code(kernel), tensors, sizes, grid, len(self.groups), may_overrun)

    def _code(self, kernel: ir.Kernel) -> int:
        """Equal kernels are printed once for the whole model."""
        key = kernel, self.target
        if (code := self.observer.codes.get(key)) is None:
            code = self.observer.codes[key] = _printed(kernel, self.target)
        if code not in self.codes:
            self.codes[code] = len(self.codes)
            self.observer.printed(kernel, code, self.target)
        return self.codes[code]
