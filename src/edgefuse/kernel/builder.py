"""Writes Kernel IR in the order that it will run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from edgefuse import expr as E
from edgefuse.dtypes import INDEX, DType
from edgefuse.expr import Expr
from edgefuse.kernel import ir


class Builder:
    def __init__(self) -> None:
        self._block: list[ir.Statement] = []
        self._names: Counter[str] = Counter()
        self.arrays: list[ir.Buffer] = []

    @property
    def body(self) -> ir.Block:
        return tuple(self._block)

    def name(self, stem: str) -> str:
        """A name that this kernel has not used. Stems are the template's words, never a file's."""
        self._names[stem] += 1
        return f"{stem}_{self._names[stem] - 1}"

    def emit(self, statement: ir.Statement) -> None:
        self._block.append(statement)

    def array(
        self,
        stem: str,
        dtype: DType,
        size: int,
        space: Literal["local", "private"] = "private",
        alignment: int = 16,
    ) -> ir.Buffer:
        name = self.name(stem)
        self.arrays.append(ir.Buffer(name, dtype, space, True, size, alignment=alignment))
        return self.arrays[-1]

    def let(self, stem: str, value: Expr, *, below: E.Operand | None = None) -> Expr:
        """Evaluates `value` now. `below` promises that an index is in `range(below)`."""
        if value.is_const:
            return value
        if below is not None:
            name = E.coordinate(self.name(stem), E.as_expr(below))
            if name.is_const:
                return name
        else:
            bounds = (value.lo, value.hi) if value.dtype.is_integer else None
            name = E.var(self.name(stem), value.dtype, lanes=value.lanes, bounds=bounds)
        self.emit(ir.Let(name, value))
        return name

    def register(self, stem: str, value: Expr, lanes: int = 0) -> Expr:
        """A mutable scalar or vector. An index register is never negative."""
        bounds = (0, INDEX.highest) if value.dtype is INDEX else None
        lanes = lanes or value.lanes
        register = E.make("register", value.dtype, (), self.name(stem), lanes=lanes, bounds=bounds)
        self.emit(ir.Declare(register, value))
        return register

    def assign(self, register: Expr, value: Expr) -> None:
        self.emit(ir.Assign(register, value))

    def store(self, buffer: ir.Buffer, index: E.Operand, value: Expr) -> None:
        self.emit(ir.Store(buffer, E.as_expr(index), value))

    def prefetch(self, buffer: ir.Buffer, index: Expr) -> None:
        """Asks a CPU to bring an element into its cache. The index need not be in range."""
        self.emit(ir.Instruction("prefetch", (), (index,), (buffer,)))

    def barrier(self) -> None:
        self.emit(ir.Instruction("barrier"))

    @contextmanager
    def withheld(self) -> Iterator[list[ir.Statement]]:
        """What is written within it goes to this list, for the caller to emit."""
        outer, self._block = self._block, []
        try:
            yield self._block
        finally:
            self._block = outer

    @contextmanager
    def loop(
        self, stem: str, stop: E.Operand, *, start: E.Operand = 0, step: int = 1, unroll: int = 0
    ) -> Iterator[Expr]:
        """`for ... in range(start, stop, step)`. A loop of one iteration is just its body."""
        first, last = E.as_expr(start), E.as_expr(stop)
        span = last - first
        if span.is_const and 0 < span.value <= step:
            yield first
            return
        bounds = (first.lo, max(first.lo, last.hi - 1))
        name = E.var(self.name(stem), bounds=bounds, below=None if last.is_const else last)
        with self.withheld() as body:
            yield name
        if span.hi > 0 and body:
            self.emit(ir.For(name, first, last, step, tuple(body), unroll))

    @contextmanager
    def loops(self, stem: str, extents: Sequence[E.Operand]) -> Iterator[tuple[Expr, ...]]:
        """A loop nest, the last extent innermost."""
        if not extents:
            yield ()
            return
        with self.loop(stem, extents[0]) as outer, self.loops(stem, extents[1:]) as inner:
            yield (outer, *inner)

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self.withheld() as body:
            yield
        self.emit(ir.While(condition, tuple(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.withheld() as body:
            yield
        self.emit(ir.If(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else of the `when` just before."""
        with self.withheld() as body:
            yield
        branch = self._block.pop()
        assert isinstance(branch, ir.If)
        self.emit(replace(branch, otherwise=tuple(body)))
