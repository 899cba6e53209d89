"""Prints a kernel's statements as SPIR-V's structured blocks."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, INDEX
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.printers.c_lanes import LaneSplitter
from edgefuse.printers.spirv import subgroups
from edgefuse.printers.spirv.memory import Memory, Place
from edgefuse.printers.spirv.module import Module
from edgefuse.printers.spirv.operations import Operations
from edgefuse.program import Code
from edgefuse.target import Target

_COORDINATES = {"group": "WorkgroupId", "groups": "NumWorkgroups", "item": "LocalInvocationId"}


def print_kernel(kernel: ir.Kernel, target: Target) -> Code:
    source, counts = _Printer(kernel, target).source(), (kernel.parameters, kernel.symbols)
    return Code(kernel.name, source, (), len(counts[0]), len(counts[1]), kernel.block, kernel.wide)


class _Printer:
    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        self.kernel, self.module, self.split = kernel, Module(target), LaneSplitter(target)
        self.operations = Operations(self.module, kernel.wide)
        self.names: dict[str, str] = {}
        """The value of each variable."""
        self.known: ChainMap[Expr, str] = ChainMap()
        """That of each expression that is in scope and cannot change."""
        statements = list(ir.statements(kernel.body))
        self.nodes = list(E.postorder(self.split.scalars(statements)))
        self.instructions = {x.name for x in statements if isinstance(x, ir.Instruction)}
        loads = [node for node in self.nodes if node.op == "load"]
        in_vectors = {x.attr for x in loads if x.lanes == 4}
        for store in statements:
            if isinstance(store, ir.Store) and store.buffer.space == "local":
                in_vectors.update(store.buffer for x in self.split.stores(store) if x.values[3:])
        passed_on = {x.attr for x in loads if x.attr.space == "global" and x.attr.writable}
        self.memory = Memory(
            self.operations,
            in_vectors,
            passed_on if "barrier" in self.instructions else set(),
            any(name.startswith("mma.") for name in self.instructions),
        )

    def source(self) -> str:
        kernel, module, memory = self.kernel, self.module, self.memory
        sizes = ir.Buffer("sizes", I64 if kernel.wide else I32)
        memory.open([*kernel.parameters, *[sizes] * bool(kernel.symbols)])
        for n, symbol in enumerate(kernel.symbols):
            place = Place(sizes, self.operations.constant(0, INDEX), 8, 8 * n)
            self.names[symbol.attr[0]] = memory.load(place, sizes.dtype, 1, None)
        for name in dict.fromkeys(node.attr[0] for node in self.nodes if node.op == "var"):
            if name[:-1] in _COORDINATES and name[-1].isdigit():
                index = self.operations.type(INDEX)
                self.names[name] = self.operations.resized(self._place(name), "%u32", index, "U")
        self._block(kernel.body)
        return module.text(kernel.name, kernel.comment, kernel.block)

    def _place(self, name: str) -> str:
        module, size = self.module, self.module.target.subgroup_size
        in_step = any(x.startswith(("mma.", "shuffle")) for x in self.instructions)
        if name == "item0" and in_step and math.prod(self.kernel.block) % size == 0:
            # Only this numbering is sure to give a subgroup consecutive work-items.
            number = module.built_in("SubgroupId", "%u32")
            first = module.value("IMul", "%u32", number, module.constant(size))
            lane = module.built_in("SubgroupLocalInvocationId", "%u32")
            return module.value("IAdd", "%u32", first, lane)
        vector = module.built_in(_COORDINATES[name[:-1]], "%u32x3")
        return module.value("CompositeExtract", "%u32", vector, name[-1])

    def _values(self, roots: Sequence[Expr]) -> list[str]:
        """The scalars that one statement reads."""
        passing: dict[Expr, str] = {}
        """What holds for this statement only."""
        for node in E.postorder(roots, self.known):
            name = self._spell(node, [passing.get(arg) or self.known[arg] for arg in node.args])
            changes = ir.changes(node) or any(arg in passing for arg in node.args)
            (passing if changes else self.known)[node] = name
        return [passing.get(root) or self.known[root] for root in roots]

    def _spell(self, node: Expr, args: Sequence[str]) -> str:
        if node.op == "var":
            return self.names[node.attr[0]]
        if node.op == "register":
            return self.module.effect("Load", self.operations.type(node.dtype), f"%{node.attr}")
        if node.op != "load":
            return self.operations.spell(node, args)
        unit, offset = (arg.value for arg in node.args[2:])
        place = Place(node.attr, args[0], unit, offset * node.lanes * node.dtype.itemsize)
        valid = None if node.args[1] is E.TRUE else args[1]
        return self.memory.load(place, node.dtype, node.lanes, valid)

    def _value(self, x: Expr) -> str:
        return self._values(self.split(x))[0]

    @contextmanager
    def _scope(self, label: str, then: str) -> Iterator[None]:
        self.known = self.known.new_child()
        with self.module.block(label, then):
            yield
        self.known = self.known.parents

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Let(name, value):
                    values = self._values(self.split(value, name.lanes))
                    self.names.update(
                        zip([x.attr[0] for x in self.split(name)], values, strict=True)
                    )
                case ir.Declare(register, value) | ir.Assign(register, value):
                    self._assign(register, self._values(self.split(value, register.lanes)))
                case ir.Store():
                    self._store(statement)
                case ir.For():
                    self._for(statement)
                case ir.While():
                    self._while(statement)
                case ir.If():
                    self._branch(statement)
                case ir.Instruction():
                    self._instruction(statement)

    def _assign(self, register: Expr, values: Sequence[str]) -> None:
        kind = self.operations.type(register.dtype)
        for lane, value in zip(self.split(register), values, strict=True):
            self.module.line(f"OpStore {self.module.variable(lane.attr, kind)} {value}")

    def _store(self, statement: ir.Store) -> None:
        accesses = list(self.split.stores(statement))
        names = iter(self._values([x for a in accesses for x in (a.index, *a.values)]))
        for access in accesses:
            dtype, count = access.values[0].dtype, len(access.values)
            offset = access.offset * count * dtype.itemsize
            place = Place(statement.buffer, next(names), access.unit.itemsize, offset)
            self.memory.store(place, dtype, [next(names) for _ in range(count)])

    def _for(self, loop: ir.For) -> None:
        module, kind, name = self.module, self.operations.type(INDEX), loop.name.attr[0]
        start, stop = self._value(loop.start), self._value(loop.stop)
        module.line(f"OpStore {module.variable(name, kind)} {start}")

        def goes_on() -> str:
            self.names[name] = module.effect("Load", kind, f"%{name}")
            return module.effect("SLessThan", "%bool", self.names[name], stop)

        def step() -> None:
            amount = self.operations.constant(loop.step, INDEX)
            module.line(f"OpStore %{name} {module.effect('IAdd', kind, self.names[name], amount)}")

        is_short = (loop.stop - loop.start).hi <= loop.unroll * loop.step
        control = "DontUnroll" if loop.unroll == 1 else "Unroll" if is_short else "None"
        self._loop(loop.body, goes_on, step, control)

    def _while(self, loop: ir.While) -> None:
        self._loop(loop.body, lambda: self._value(loop.condition), lambda: None, "None")

    def _loop(
        self, body: ir.Block, goes_on: Callable[[], str], step: Callable[[], None], control: str
    ) -> None:
        module = self.module
        head, test, inside, again, end = map(module.fresh, ("loop", "test", "do", "next", "end"))
        module.line(f"OpBranch {head}")
        module.start(head)
        module.line(f"OpLoopMerge {end} {again} {control}")
        module.line(f"OpBranch {test}")
        with self._scope(test, again):
            module.line(f"OpBranchConditional {goes_on()} {inside} {end}")
            module.start(inside)
            self._block(body)
        with module.block(again, head):
            step()
        module.start(end)

    def _branch(self, branch: ir.If) -> None:
        if branch.condition.is_const:
            self._block(branch.body if branch.condition is E.TRUE else branch.otherwise)
            return
        module, condition = self.module, self._value(branch.condition)
        then, other, end = map(module.fresh, ("then", "else", "end"))
        module.line(f"OpSelectionMerge {end} None")
        module.line(f"OpBranchConditional {condition} {then} {other if branch.otherwise else end}")
        with self._scope(then, end):
            self._block(branch.body)
        if branch.otherwise:
            with self._scope(other, end):
                self._block(branch.otherwise)
        module.start(end)

    def _instruction(self, instruction: ir.Instruction) -> None:
        name, buffers = instruction.name, instruction.buffers
        args = self._values([lane for arg in instruction.args for lane in self.split(arg)])
        if name == "barrier":
            self.memory.barrier()
        elif name == "point":
            self.memory.point(buffers[0], buffers[1], args[0])
        elif name == "advance":
            self.memory.advance(buffers[0], args[0])
        elif name.startswith("shuffle"):
            (result,), index = instruction.results, self.operations.type(INDEX)
            which = self.operations.resized(args[1], index, "%u32", "U")
            kind = self.operations.type(result.dtype)
            self._assign(result, [subgroups.shuffle(self.module, name, kind, args[0], which)])
        else:
            (total,) = instruction.results
            before = self._values(self.split(total))
            self._assign(total, subgroups.multiply_matrices(self.module, name, before, args))
