"""Kernel IR as LLVM IR text.

Each expression is written once, in the outermost scope that has its variables, and addresses are
built up loop by loop. That is all the optimisation these kernels need before code generation.
A kernel is `void kernel(ptr arguments, i64 task, i64 thread)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32, I64, INDEX, U8, U64, DType
from edgefuse.expr import Expr
from edgefuse.expr.node import remembered
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir
from edgefuse.printers.llvm_operations import Operations, literal, scalar_type, suffix, type_of
from edgefuse.program import Code
from edgefuse.target import Target

_NOWHERE = "@nowhere = private unnamed_addr constant [512 x i8] zeroinitializer, align 64"
"""What a load reads in place of memory that it must not touch."""
_WIDEST_STRIDE = 4
"""Up to here, it is cheaper to load the elements between those of a vector too."""
_LONG_LOOP = 30
"""Lines from which a loop that stores, or holds another, hides its counter behind `llvm.expect`.

That costs no instruction, and LLVM's strength reduction then leaves the loop alone. It would take
up to a third of the time of code generation, for a gain that only short loops and sums can feel.
"""


def print_kernel(kernel: ir.Kernel, target: Target) -> Code:
    printer = _Printer(kernel, target)
    printer.block(kernel.body)
    lines = [
        *(f"; {line}" for line in kernel.comment.splitlines()),
        f"define void @{kernel.name}(ptr %arguments, i64 %group0, i64 %thread) nounwind {{",
        "entry:",
        *printer.allocations,
        *printer.scopes[0].lines,
        "  ret void\n}\n",
    ]
    preamble = (_NOWHERE, *printer.operations.declarations)
    counts = len(kernel.parameters), len(kernel.symbols)
    return Code(kernel.name, "\n".join(lines), preamble, *counts, (1,), True)


@remembered
def _constant(x: Expr, lanes: int) -> str:
    return literal(x.value, x.dtype, lanes)


@remembered
def _picks(lanes: tuple[int, ...]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {n}' for n in lanes)}>"


@remembered
def lane_of(x: Expr, n: int) -> Expr:
    """Lane `n` of a vector index, computed as a scalar."""
    if x.op == "lane":
        return E.const(n)
    if (
        x.lanes > 1
        and (x.op in ("and", "lt", "not") or x.dtype is INDEX)
        and x.args
        and x.op not in ("shuffle", "splat")
    ):
        return rebuild(x, tuple(lane_of(arg, n) for arg in x.args))
    return ir.shuffle(x, [n])


def _from_data(index: Expr) -> Expr | None:
    """The part of a vector index that differs by lane, if it depends on data and fits 32 bits."""
    terms, _ = E.terms_of(index)
    offsets = E.from_terms({atom: k for atom, k in terms.items() if atom.lanes > 1}, 0)
    is_short = I32.lowest <= offsets.lo and offsets.hi <= I32.highest
    return offsets if is_short and any(x.lanes > 1 for x in ir.loads(offsets)) else None


def _in_32_bits(x: Expr) -> Expr:
    """An index's low bits. Its steps take twice the lanes so, and AVX2 has no 64-bit minimum."""
    if x.op == "sum":
        terms, constant = E.terms_of(x)
        parts = [_in_32_bits(atom) * E.const(k).cast(I32) for atom, k in terms.items()]
        return sum(parts, E.const(constant).cast(I32))
    if x.op in ("min", "max") and all(I32.lowest <= n.lo and n.hi <= I32.highest for n in x.args):
        return E.binary(x.op, *map(_in_32_bits, x.args))
    return x.cast(I32)


def _as_one_test(x: Expr) -> Expr:
    """`n < low or high <= n` in one comparison. AVX2 is slow to narrow the masks of 64-bit ones."""
    if x.op == "or" and {arg.op for arg in x.args} == {"lt", "le"}:
        (high, n), (same, low) = (arg.args for arg in sorted(x.args, key=lambda arg: arg.op))
        if n is same and n.dtype is I64 and low.hi <= high.lo:
            return (n - low).cast(U64) >= (high - low).cast(U64)
    return x


def _held_lanes(register: Expr) -> int:
    """A power of two. LLVM takes any other vector apart to carry it around a loop."""
    return 1 << (register.lanes - 1).bit_length()


def _strided(load: Expr, start: Expr, stride: int) -> Expr:
    """The load, as dense ones and a shuffle. They read nothing before or after its elements."""
    lanes, valid = load.lanes, load.args[1]
    last = (lanes - 1) * (stride - 1)
    offsets = [*range(0, last, lanes), last]
    parts = [ir.load(load.attr, start + n + E.lane(lanes), valid, load.dtype) for n in offsets]
    places = [n * stride for n in range(lanes)]
    skip = (len(offsets) - 1) * lanes - last
    return ir.shuffle(ir.joined(parts), [n + skip * (n >= last + skip) for n in places])


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: list[object] = field(default_factory=list)
    sure: int = 0
    """The outermost level from which this scope is sure to be reached. Loads move no further."""


class _Printer:
    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        self.scopes = [_Scope()]
        self.allocations: list[str] = []
        self.operations = Operations(target, self._emit)
        self._numbers = itertools.count()
        self._values: dict[object, tuple[str, int]] = {}
        """The name of each computed thing, and its level: the scope that it is valid in. One
        level past the innermost scope means the current statement only."""
        self._passing: list[object] = []
        self._level = 0
        for n, name in enumerate(
            [*(b.name for b in kernel.parameters), *(s.attr[0] for s in kernel.symbols)]
        ):
            slot = self._emit(f"getelementptr i64, ptr %arguments, i64 {n}")
            own = "ptr" if n < len(kernel.parameters) else "i64"
            self._here(f"%{name} = load {own}, ptr {slot}")
        for array in kernel.arrays:
            self.allocations.append(
                f"  %{array.name} = alloca [{array.size * array.dtype.itemsize} x i8], align 64"
            )

    def _emit(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.scopes[self._level if self._level < len(self.scopes) else -1].lines.append(
            f"  {name} = {instruction}"
        )
        return name

    def _keep(self, key: object, name: str, level: int) -> tuple[str, int]:
        self._values[key] = name, level
        (self.scopes[level].known if level < len(self.scopes) else self._passing).append(key)
        return name, level

    def _here(self, text: str) -> None:
        """Writes the instruction that ends a statement."""
        self.scopes[-1].lines.append(text if text.endswith(":") else "  " + text)
        for key in self._passing:
            self._values.pop(key, None)
        self._passing.clear()

    @contextmanager
    def _scope(self, entered: bool = False) -> Iterator[list[str]]:
        self.scopes.append(_Scope(sure=self.scopes[-1].sure if entered else len(self.scopes)))
        yield self.scopes[-1].lines
        for key in self.scopes.pop().known:
            self._values.pop(key, None)

    def block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Let(name, value):
                    text = self.value(value, name.lanes)[0]
                    self._keep(name, text, len(self.scopes) - 1)
                    self._here(f"; {name!r} = {text}")
                case ir.Declare(register, value) | ir.Assign(register, value):
                    lanes = _held_lanes(register)
                    own = type_of(register.dtype, lanes)
                    if isinstance(statement, ir.Declare):
                        self.allocations.append(f"  %{register.attr} = alloca {own}")
                    text = self.value(value, register.lanes)[0]
                    if lanes > register.lanes:
                        self._level = len(self.scopes)
                        text = self._resized(text, register.dtype, register.lanes, lanes)
                    self._here(f"store {own} {text}, ptr %{register.attr}")
                case ir.Store():
                    self._store(statement)
                case ir.For():
                    self._for(statement)
                case ir.While(condition, body):
                    self._while(condition, body)
                case ir.If(condition, body, otherwise):
                    self._if(condition, body, otherwise)
                case ir.Instruction("prefetch", _, (index,), (buffer,)):
                    address = self._address(buffer, index, buffer.dtype)[0]
                    args = [("ptr", address), ("i32", "0"), ("i32", "2"), ("i32", "1")]
                    self._here(self.operations.call("llvm.prefetch.p0", "void", args))
                case _:
                    raise NotImplementedError(statement)

    def _for(self, loop: ir.For) -> None:
        name = loop.name.attr[0]
        start, stop = self.value(loop.start)[0], self.value(loop.stop)[0]
        runs = self.value(loop.start < loop.stop)[0]
        self._here(f"; for {name}")
        with self._scope(entered=runs == "true") as lines:
            self._keep(loop.name, f"%{name}", len(self.scopes) - 1)
            self.block(loop.body)
        counter = f"%{name}"
        if len(lines) > _LONG_LOOP and any(
            isinstance(statement, ir.Store | ir.For) for statement in ir.statements(loop.body)
        ):
            counter = f"%{name}.counter"
            same = self.operations.call("llvm.expect.i64", "i64", [("i64", counter), ("i64", "0")])
            lines.insert(0, f"  %{name} = {same}")
        self.scopes[-1].lines += [
            f"  br i1 {runs}, label %{name}.enter, label %{name}.end",
            f"{name}.enter:\n  br label %{name}.body\n{name}.body:",
            f"  {counter} = phi i64 [{start}, %{name}.enter], [%{name}.next, %{name}.again]",
            *lines,
            f"  br label %{name}.again\n{name}.again:",
            f"  %{name}.next = add nsw i64 {counter}, {loop.step}",
            f"  %{name}.more = icmp slt i64 %{name}.next, {stop}",
            f"  br i1 %{name}.more, label %{name}.body, label %{name}.end\n{name}.end:",
        ]

    def _while(self, condition: Expr, body: ir.Block) -> None:
        name = f"while{next(self._numbers)}"
        with self._scope() as lines:
            self._here(f"br i1 {self.value(condition)[0]}, label %{name}.body, label %{name}.end")
            self._here(f"{name}.body:")
            self.block(body)
        self.scopes[-1].lines += [
            f"  br label %{name}\n{name}:",
            *lines,
            f"  br label %{name}\n{name}.end:",
        ]

    def _if(self, condition: Expr, body: ir.Block, otherwise: ir.Block) -> None:
        if condition.is_const:
            self.block(body if condition is E.TRUE else otherwise)
            return
        name, holds = f"if{next(self._numbers)}", self.value(condition)[0]
        self._here(f"; {name}")
        text = [f"  br i1 {holds}, label %{name}.then, label %{name}.else"]
        for label, block in (("then", body), ("else", otherwise)):
            with self._scope() as lines:
                self.block(block)
            text += [f"{name}.{label}:", *lines, f"  br label %{name}.end"]
        self.scopes[-1].lines += [*text, f"{name}.end:"]

    def _store(self, store: ir.Store) -> None:
        value = store.value.cast(U8) if store.value.dtype is BOOL else store.value
        lanes, dtype, line = store.index.lanes, value.dtype, E.lane_stride(store.index)
        if lanes == 1 or (line is not None and line[1] == 1):
            assert line is not None
            parts = [(line[0], self.value(value, lanes)[0], type_of(dtype, lanes))]
        else:
            parts = [
                (lane_of(store.index, n), self.value(ir.shuffle(value, [n]))[0], scalar_type(dtype))
                for n in range(lanes)
            ]
        places = [self._address(store.buffer, index, dtype)[0] for index, _, _ in parts]
        for place, (_, text, own) in zip(places, parts, strict=True):
            self._here(f"store {own} {text}, ptr {place}, align 1")

    def value(self, root: Expr, lanes: int = 1) -> tuple[str, int]:
        """The name and level of `root`, repeated to `lanes` if it is a scalar."""
        if root.op == "const":
            return _constant(root, lanes), 0
        if root.lanes < lanes:
            root = ir.splat(root, lanes)
        values = self._values
        if root in values:
            return values[root]
        pending = [(root, False)]
        while pending:
            x, has_args = pending.pop()
            if x in values:
                continue
            if has_args or x.op == "load":
                self._keep(x, *self._compute(x))
                continue
            pending.append((x, True))
            for arg in x.args:
                if arg not in values and arg.op != "const":
                    pending.append((arg, False))
        return values[root]

    def _compute(self, x: Expr) -> tuple[str, int]:
        if x.op == "var":  # Loop variables and lets are known already; this is a parameter.
            return f"%{x.attr[0]}", 0
        if x.op == "lane":
            return f"<{', '.join(f'i64 {n}' for n in range(x.lanes))}>", 0
        if x.op == "register":
            self._level = len(self.scopes)
            lanes = _held_lanes(x)
            name = self._emit(f"load {type_of(x.dtype, lanes)}, ptr %{x.attr}")
            is_padded = lanes > x.lanes
            return self._resized(name, x.dtype, lanes, x.lanes) if is_padded else name, self._level
        if x.op == "load":
            return self._load(x)
        if x.op == "sum":
            return self._sum(x)
        if (shorter := _as_one_test(x)) is not x:
            return self.value(shorter, x.lanes)
        same_lanes = x.op not in ("splat", "shuffle", "bitcast", "byte_pairs")
        names, level = [], 0
        for arg in x.args:
            name, at = self.value(arg, x.lanes if same_lanes else 1)
            names.append(name)
            level = at if at > level else level
        self._level = level
        if x.op in ("div", "rem") and x.dtype.is_integer and not x.args[1].is_const:
            self._level = max(self._level, len(self.scopes) - 1)
        return (
            self.operations.spell(x, names) if same_lanes else self._move(x, names)
        ), self._level

    def _resized(self, name: str, dtype: DType, before: int, after: int) -> str:
        picks = ", ".join(f"i32 {n if n < before else 'poison'}" for n in range(after))
        own = type_of(dtype, before)
        return self._emit(f"shufflevector {own} {name}, {own} poison, <{after} x i32> <{picks}>")

    def _move(self, x: Expr, args: list[str]) -> str:
        own, source = type_of(x.dtype, x.lanes), type_of(x.args[0].dtype, x.args[0].lanes)
        if x.op == "bitcast":
            return self._emit(f"bitcast {source} {args[0]} to {own}")
        if x.op == "byte_pairs":
            return self.operations.byte_pairs(x, args)
        if x.op == "splat":
            first = self._emit(f"insertelement {own} poison, {source} {args[0]}, i32 0")
            return self._emit(
                f"shufflevector {own} {first}, {own} poison, <{x.lanes} x i32> zeroinitializer"
            )
        if x.lanes == 1:
            which, n = divmod(x.attr[0], x.args[0].lanes)
            return self._emit(f"extractelement {source} {args[which]}, i32 {n}")
        second = [*args, "poison"][1]
        return self._emit(f"shufflevector {source} {args[0]}, {source} {second}, {_picks(x.attr)}")

    def _terms(self, x: Expr) -> tuple[list[tuple[str, int]], int]:
        """The terms of an index from the outermost level in, and its constant."""
        atoms, constant = E.terms_of(x)
        terms = []
        for atom, k in atoms.items():
            name, level = self.value(atom, x.lanes)
            if k != 1:
                name, level = self._shared(
                    f"mul {type_of(INDEX, x.lanes)} {name}, {literal(k, INDEX, x.lanes)}", level
                )
            terms.append((name, level))
        return sorted(terms, key=lambda term: term[1]), constant

    def _shared(self, instruction: str, level: int) -> tuple[str, int]:
        if instruction not in self._values:
            self._level = level
            self._keep(instruction, self._emit(instruction), level)
        return self._values[instruction]

    def _sum(self, x: Expr) -> tuple[str, int]:
        terms, constant = self._terms(x)
        total, level = terms[0]
        for name, at in terms[1:] + [(literal(constant, INDEX, x.lanes), 0)] * bool(constant):
            total, level = self._shared(
                f"add {type_of(INDEX, x.lanes)} {total}, {name}", max(level, at)
            )
        return total, level

    def _address(self, buffer: ir.Buffer, index: Expr, dtype: DType) -> tuple[str, int]:
        terms, constant = self._terms(index)
        pointer, level, element = f"%{buffer.name}", 0, f"i{8 * dtype.itemsize}"
        for name, at in terms + [(str(constant), 0)] * bool(constant):
            pointer, level = self._shared(
                f"getelementptr {element}, ptr {pointer}, i64 {name}", max(level, at)
            )
        return pointer, level

    def _by_lanes(self, load: Expr, places: list[Expr]) -> tuple[str, int]:
        own, element = type_of(load.dtype, load.lanes), scalar_type(load.dtype)
        parts = [
            self.value(ir.load(load.attr, at, lane_of(load.args[1], n), load.dtype))
            for n, at in enumerate(places)
        ]
        result, self._level = "poison", max(level for _, level in parts)
        for n, (name, _) in enumerate(parts):
            result = self._emit(f"insertelement {own} {result}, {element} {name}, i32 {n}")
        return result, self._level

    def _load(self, x: Expr) -> tuple[str, int]:
        (index, valid), buffer, lanes = x.args, x.attr, x.lanes
        if x.dtype is BOOL:
            return self.value(ir.load(buffer, index, valid, U8).ne(0))
        line, own = E.lane_stride(index), type_of(x.dtype, lanes)
        floor = len(self.scopes) if buffer.writable else self.scopes[-1].sure
        dense = lanes == 1 or (line is not None and line[1] == 1)
        if line and 1 < line[1] <= _WIDEST_STRIDE < lanes + 1 and valid.lanes == 1:
            return self.value(_strided(x, *line))
        if not dense and line is None and (offsets := _from_data(index)) is not None:
            # One vector finds all the places. The processor's own gather is no faster, and on some
            # it is far slower.
            start, short = index - offsets, _in_32_bits(offsets)
            return self._by_lanes(
                x, [start + ir.shuffle(short, [n]).cast(INDEX) for n in range(lanes)]
            )
        if not dense or (valid.lanes > 1 and x.dtype.bits < 32):
            return self._by_lanes(x, [lane_of(index, n) for n in range(lanes)])
        assert line is not None
        (pointer, at), (mask, mask_at) = self._address(buffer, line[0], x.dtype), self.value(valid)
        self._level = max(floor, at, mask_at)
        if valid.lanes > 1:
            args = [
                ("ptr", pointer),
                ("i32", "1"),
                (type_of(BOOL, lanes), mask),
                (own, "zeroinitializer"),
            ]
            return self._emit(
                self.operations.call(f"llvm.masked.load.{suffix(x.dtype, lanes)}.p0", own, args)
            ), self._level
        if valid is not E.TRUE:
            pointer = self._emit(f"select i1 {mask}, ptr {pointer}, ptr @nowhere")
        return self._emit(f"load {own}, ptr {pointer}, align 1"), self._level
