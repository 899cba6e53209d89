"""Prints a kernel as OpenCL C 1.2, or as CUDA C++ that needs no headers."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, INDEX
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.printers.c_dialects import Cuda, OpenCL, images_of
from edgefuse.printers.c_instructions import AWAIT_INPUTS, spell_instruction
from edgefuse.printers.c_lanes import LaneSplitter
from edgefuse.printers.c_operations import PREFIX, SUM, Operations, Text, repeats_operands
from edgefuse.program import Code
from edgefuse.target import Target

_LONGEST_EXPRESSION = 72
"""Characters. A longer one is given a name, which also bounds how deep brackets nest."""
_AWAITED = E.var("awaited inputs")
"""It is known wherever the printer need not add a wait for the kernel before."""


def print_kernel(kernel: ir.Kernel, target: Target) -> Code:
    printer = _Printer(kernel, target)
    source = printer.source()
    images = images_of(kernel)
    return Code(
        kernel.name,
        source,
        tuple(printer.dialect.preamble),
        len(kernel.parameters),
        len(kernel.symbols),
        kernel.block,
        kernel.wide,
        tuple((n, x.dtype) for n, x in enumerate(kernel.parameters) if x in images),
        printer.dialect.requested_bytes,
    )


class _Printer:
    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        self.kernel = kernel
        self.dialect = (Cuda if target.dialect == "cuda" else OpenCL)(target, kernel.wide)
        self.operations = Operations(self.dialect)
        self.split = LaneSplitter(target)
        self.lines: list[str] = []
        self.depth = 1
        self.temporaries = 0
        self.known: ChainMap[Expr, Text] = ChainMap()
        """The text of each expression that is in scope and cannot change."""
        self.readers: Counter[Expr] = Counter()
        names = (x.name for x in ir.statements(kernel.body) if isinstance(x, ir.Instruction))
        if not target.overlaps_launches or "await_inputs" in names:
            self.known[_AWAITED] = Text("")

    def source(self) -> str:
        kernel, dialect = self.kernel, self.dialect
        self._count_readers()
        self._block(kernel.body)
        self._await()  # Even with nothing to do: the next kernel waits for this one alone.
        table = (ir.Buffer("sizes", I64 if kernel.wide else I32),) if kernel.symbols else ()
        prefix, parameters, opening = dialect.opening(
            replace(kernel, parameters=kernel.parameters + table)
        )
        opening += filter(None, map(dialect.late_declaration, table))
        index, pitch = dialect.type(INDEX), 1 if kernel.wide else 2
        for n, symbol in enumerate(kernel.symbols):
            opening.append(f"const {index} {symbol.attr[0]} = sizes[{n * pitch}];")
        used = {node.attr[0] for node in self.readers if node.op == "var"}
        coordinates = [
            f"const {index} {kind}{axis} = {dialect.coordinate(kind, axis)};"
            for kind in ("group", "groups", "item")
            for axis in range(3)
            if f"{kind}{axis}" in used
        ]
        declarations = (*dialect.arrays(kernel.arrays), *opening, *coordinates)
        lines = [
            *(f"// {line}" for line in kernel.comment.splitlines()),
            prefix,
            f"void {kernel.name}(" + ",".join(f"\n    {text}" for text in parameters) + ") {",
            *(f"  {line}" for line in declarations),
            *self.lines,
            "}\n",
        ]
        return "\n".join(lines)

    def _count_readers(self) -> None:
        roots = self.split.scalars(ir.statements(self.kernel.body))
        self.readers.update(roots)
        for node in E.postorder(roots):
            self.readers.update(node.args * (2 if repeats_operands(node) else 1))

    def _line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def _scope(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self.depth, self.known = self.depth + 1, self.known.new_child()
        yield
        self.depth, self.known = self.depth - 1, self.known.parents
        self._line("}")

    def _name(self, node: Expr, text: Text) -> Text:
        self.temporaries += 1
        name = f"v{self.temporaries}"
        self._line(f"const {self.operations.type_of(node)} {name} = {text.code};")
        return Text(name)

    def _await(self) -> None:
        """It comes as late as it can, so that the first addresses are ready when the inputs are."""
        if _AWAITED not in self.known:
            self.known[_AWAITED] = Text("")
            self._line(AWAIT_INPUTS)

    def _locate(self, buffer: ir.Buffer) -> None:
        self._await()
        line, name = self.dialect.late_declaration(buffer), E.var(buffer.name)
        if line and buffer in self.kernel.parameters and name not in self.known:
            self.known[name] = Text(buffer.name)
            self._line(line)

    def _texts(self, roots: Sequence[Expr]) -> list[Text]:
        """The scalars that one statement reads, after the lines that name their parts."""
        passing: dict[Expr, Text] = {}
        """What holds for this statement only."""
        for node in E.postorder(roots, self.known):
            args = [passing.get(arg) or self.known[arg] for arg in node.args]
            if node.op == "load":
                self._locate(node.attr)
            text = self.operations.spell(node, args)
            worth_naming = self.readers[node] > 1 or len(text.code) > _LONGEST_EXPRESSION
            if node.op == "load" or (node.args and node.op != "word" and worth_naming):
                text = self._name(node, text)
            changes = ir.changes(node) or any(arg in passing for arg in node.args)
            (passing if changes else self.known)[node] = text
        return [passing.get(root) or self.known[root] for root in roots]

    def _text(self, x: Expr) -> Text:
        return self._texts(self.split(x))[0]

    def _names(self, x: Expr) -> list[str]:
        return [self.operations.spell(lane, ()).code for lane in self.split(x)]

    def _block(self, block: ir.Block) -> None:
        last = max((n for n, x in enumerate(block) if not isinstance(x, ir.If)), default=-1)
        for n, statement in enumerate(block):
            # Only a branch that nothing but branches follow has a wait of its own.
            if n <= last and isinstance(statement, ir.For | ir.While | ir.If):
                self._await()
            match statement:
                case ir.Let(name, value):
                    self._declare("const ", name, value)
                case ir.Declare(register, value):
                    self._declare("", register, value)
                case ir.Assign():
                    self._assign(statement)
                case ir.Store():
                    self._store(statement)
                case ir.For():
                    self._loop(statement)
                case ir.While(condition, body):
                    with self._scope("while (true)"):
                        self._line(f"if (!{self._text(condition).within(PREFIX)}) break;")
                        self._block(body)
                case ir.If():
                    self._branch(statement)
                case ir.Instruction():
                    self._instruction(statement)

    def _declare(self, qualifier: str, variable: Expr, value: Expr) -> None:
        texts = self._texts(self.split(value, variable.lanes))
        pairs = [f"{n} = {t.code}" for n, t in zip(self._names(variable), texts, strict=True)]
        together = sum(map(len, pairs)) < _LONGEST_EXPRESSION
        for text in [", ".join(pairs)] if together else pairs:
            self._line(f"{qualifier}{self.dialect.type(variable.dtype)} {text};")

    def _assign(self, statement: ir.Assign) -> None:
        register = statement.register
        lanes, values = self.split(register), self.split(statement.value, register.lanes)
        texts = self._texts(values)
        for n in range(1, len(lanes)):
            # A lane that reads an earlier one must see it as it was.
            if not set(lanes[:n]).isdisjoint(E.postorder([values[n]], self.known)):
                texts[n] = self._name(values[n], texts[n])
        for name, text in zip(self._names(register), texts, strict=True):
            self._line(f"{name} = {text.code};")

    def _store(self, statement: ir.Store) -> None:
        accesses = list(self.split.stores(statement))
        texts = iter(self._texts([x for a in accesses for x in (a.index, *a.values)]))
        self._locate(statement.buffer)
        for access in accesses:
            index, values = next(texts), [next(texts).code for _ in access.values]
            name, value = self.dialect.stored_type(access.values[0].dtype), values[0]
            if len(values) > 1:
                name += str(len(values))
                value = self.dialect.vector(name, values)
            unit = access.unit.itemsize
            place = self.operations.element(statement.buffer, index, access.offset, unit, name)
            self._line(f"{place.code} = {value};")

    def _loop(self, loop: ir.For) -> None:
        start, stop = self._texts([*self.split(loop.start), *self.split(loop.stop)])
        if any(map(ir.changes, E.postorder([loop.stop]))):
            stop = self._name(loop.stop, stop)
        (name,) = self._names(loop.name)
        if loop.unroll:
            self._line(f"#pragma unroll {loop.unroll}")
        first = f"{self.dialect.type(INDEX)} {name} = {start.code}"
        step = f"{name}++" if loop.step == 1 else f"{name} += {loop.step}"
        with self._scope(f"for ({first}; {name} < {stop.within(SUM)}; {step})"):
            self._block(loop.body)

    def _branch(self, branch: ir.If) -> None:
        if branch.condition.is_const:
            self._block(branch.body if branch.condition is E.TRUE else branch.otherwise)
            return
        with self._scope(f"if ({self._text(branch.condition).code})"):
            self._block(branch.body)
        if branch.otherwise:
            self.lines.pop()
            with self._scope("} else"):
                self._block(branch.otherwise)

    def _instruction(self, instruction: ir.Instruction) -> None:
        texts = self._texts([lane for arg in instruction.args for lane in self.split(arg)])
        results = [name for register in instruction.results for name in self._names(register)]
        args, buffers = [text.within(PREFIX) for text in texts], instruction.buffers
        if instruction.name != "prefetch":
            self._await()
        if instruction.name == "point":
            self._locate(buffers[1])
            self._line(self.operations.point(buffers[0], buffers[1], texts[0]))
        elif instruction.name == "advance":
            self._line(f"{buffers[0].name} += {args[0]};")
        else:
            self._line(spell_instruction(instruction, results, args, self.dialect))
