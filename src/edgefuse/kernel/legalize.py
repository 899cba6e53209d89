"""Rewrites what a target lacks, or leaves undefined, into what it has."""

from __future__ import annotations

from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F16, F32, I8, I16, I32, INDEX, U8, U16, DType, unsigned
from edgefuse.errors import DeviceError
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir, narrow, rescaling, saturation, short_rescaling, substitutes, tables
from edgefuse.kernel.functions import FUNCTIONS
from edgefuse.kernel.long_integers import as_words
from edgefuse.kernel.pointers import step_pointers
from edgefuse.target import Target


def legalize(kernel: ir.Kernel, target: Target) -> ir.Kernel:
    body = kernel.body
    if target.matrix_shapes and not target.ptx:
        body = substitutes.for_instructions(body, kernel.block[0])
    body = ir.map_expressions(body, _Legalizer(target).lower)
    if not target.has_int64:
        if kernel.wide:
            raise DeviceError(f"{target.label} has no 64-bit integers, which tensors of 1 GiB need")
        body = as_words(body)
    return replace(kernel, body=body if target.has_fast_int64 else step_pointers(body))


class _Legalizer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._done: dict[Expr, Expr] = {}

    def lower(self, root: Expr) -> Expr:
        done = self._done
        pending = [(root, False)]
        while pending:
            node, has_legal_args = pending.pop()
            if node in done:
                continue
            if has_legal_args:
                done[node] = self._lower_node(node, tuple(map(done.__getitem__, node.args)))
            elif (better := self._improve(node)) is not None:
                done[node] = self.lower(better)
            else:
                pending.append((node, True))
                for arg in node.args:
                    if arg not in done:
                        pending.append((arg, False))
        return done[root]

    def _lower_node(self, node: Expr, args: tuple[Expr, ...]) -> Expr:
        expanded: Expr | None
        if self._lacks(node.dtype) or (node.op == "cast" and self._lacks(node.args[0].dtype)):
            expanded = self._as_bits(node, args)
        else:
            same = node if args == node.args else rebuild(node, args)
            if (expanded := self._expand(same)) is None:
                self._done[same] = same
                return same
        self._done.update(zip(args, args, strict=True))
        return self.lower(expanded)

    def _improve(self, x: Expr) -> Expr | None:
        """A cheaper equal of a node whose arguments are not yet rewritten."""
        if not self.target.has_fast_int64:
            return short_rescaling.saturated(x)
        if x.op == "cast" and x.dtype in (I8, U8, I16, U16) and x.args[0].dtype is I32:
            saturates = x.lanes > 2 and self.target.has_feature("neon")
            return saturation.narrow(x) if saturates else None
        if x.op == "select" and x.lanes > 1 and self.target.triple:
            return _zero_by_guard(x)
        if x.dtype is not I32 or not self.target.triple:
            return None
        if x.op == "cast" and x.args[0].dtype is INDEX and x.lanes > 1:
            # A vector of positions is built in 32 bits, and not narrowed from two of 64.
            line = E.lane_stride(x.args[0])
            if line is not None and not line[0].is_const:
                return line[0].cast(I32) + (x.args[0] - line[0]).cast(I32)
        if x.op == "max":
            return rescaling.clamp_first(x)
        if x.op == "add" and x.args[0].op == "min" and x.args[1].is_const:
            # The offset of an operand's form, moved inside a clamp, meets the zero point there.
            (inner, top), offset = x.args[0].args, x.args[1]
            moved = rescaling.clamp_first(inner) if inner.op == "max" else None
            if moved is not None and top.is_const and max(abs(top.lo), abs(offset.lo)) < 1 << 29:
                return E.minimum(moved + offset, top + offset)
        return None

    def _lacks(self, dtype: DType) -> bool:
        return dtype.is_narrow and not (dtype is F16 and self.target.has_float16)

    def _as_bits(self, node: Expr, args: tuple[Expr, ...]) -> Expr:
        """A type that the target lacks is held as an unsigned integer."""
        bits = unsigned(node.dtype.itemsize)
        if node.op == "const":
            return E.const(narrow.bits_of(node.value, node.dtype), bits)
        if node.op == "cast":
            source = node.args[0].dtype
            x = narrow.decode(args[0], source) if self._lacks(source) else args[0]
            return narrow.encode(x, node.dtype) if self._lacks(node.dtype) else x.cast(node.dtype)
        if node.op == "bitcast":
            return E.bitcast(args[0], bits)
        if node.op == "select":
            return E.select(*args)
        return E.make(node.op, bits, args, node.attr, lanes=node.lanes)

    def _expand(self, x: Expr) -> Expr | None:
        """What replaces a node whose arguments are legal; None if it is legal too."""
        op, dtype = x.op, x.dtype
        if dtype is INDEX:
            return _by_positive_divisor(x) if op in ("floordiv", "mod") else None
        if op == "cast" and F16 in (dtype, x.args[0].dtype) and F32 not in (dtype, x.args[0].dtype):
            return x.args[0].cast(F32).cast(dtype)
        if (substitute := substitutes.for_operation(x, self.target)) is not None:
            return substitute
        if op in FUNCTIONS and dtype is F32 and not self.target.has_math_library:
            return FUNCTIONS[op](*x.args)
        if op == "bitcast" and BOOL in (dtype, x.args[0].dtype):  # A byte in memory, a bit here.
            return (
                E.bitcast(x.args[0], U8).ne(0)
                if dtype is BOOL
                else E.bitcast(x.args[0].cast(U8), dtype)
            )
        if op == "cast" and dtype in (I8, U8) and not self.target.has_fast_int64:
            return short_rescaling.low_byte(x)
        if op == "load":
            return tables.in_registers(x, self.target)
        if op == "sigmoid":
            return 1 / (E.unary("exp", -x.args[0]) + 1)
        if op == "rescale":
            return rescaling.expand(x.args[0], x.args[1], x.args[2], x.attr, self.target)
        if op == "dot" and not (
            self.target.triple or (self.target.has_dot4 and x.attr != "s16s16")
        ):
            return _dot(x.args[0], x.args[1], x.args[2], x.attr)
        if op == "dot" and self.target.triple and x.lanes > self.target.lanes:
            return ir.by_registers(lambda *parts: rebuild(x, parts), self.target.lanes, *x.args)
        if op in ("min", "max") and dtype.is_float and not self.target.has_feature("neon"):
            a, b = x.args
            beaten = b < a if op == "min" else a < b
            if b.is_const and b.lo == b.lo:
                return E.select(beaten, b, a)
            if self.target.triple:  # The inner choice is one instruction of x86.
                return E.select(E.is_nan(b), b, E.select(beaten, b, a))
            return E.select(beaten | E.is_nan(b), b, a)
        if op in ("shl", "shr") and not 0 <= x.args[1].lo <= x.args[1].hi < dtype.bits:
            return E.binary(op, x.args[0], x.args[1] & (dtype.bits - 1))
        if op in ("div", "rem") and dtype.is_integer:
            return _safe_division(x)
        return None


def _zero_by_guard(x: Expr) -> Expr | None:
    """A choice between a guarded load and zero as one load, which gives zero where not valid."""
    if x.op == "load":
        return x if x.args[1].lanes == 1 and x.args[1] is not E.TRUE else None
    if x.op != "select" or x.args[0].lanes > 1 or x.args[2] is not E.const(0, x.dtype):
        return None
    load = _zero_by_guard(x.args[1])
    if load is None or load.lanes != x.lanes:
        return None
    return ir.load(load.attr, load.args[0], load.args[1] & x.args[0], load.dtype)


def _by_positive_divisor(x: Expr) -> Expr | None:
    """An extent of 0 divides only in loops that never run, but printers hoist out of those."""
    top, divisor = x.args
    if divisor.lo > 0:
        return None
    positive = E.make("max", INDEX, (divisor, E.ONE), bounds=(1, max(divisor.hi, 1)))
    return E.make(x.op, INDEX, (top, positive), bounds=(x.lo, x.hi))


def _safe_division(x: Expr) -> Expr | None:
    """Hardware traps on a divisor of 0, and on the least integer over -1."""
    a, b = x.args
    if b.lo > 0 or b.hi < -1 or x.attr == "guarded":
        return None
    trapping = b.eq(0) | b.eq(-1) if x.dtype.kind == "int" else b.eq(0)
    safe = E.make(x.op, x.dtype, (a, E.select(trapping, 1, b)), "guarded")
    return E.select(trapping, a * b if x.op == "div" else 0, safe)


def _dot(total: Expr, a: Expr, b: Expr, kind: str) -> Expr:
    width = 16 if kind == "s16s16" else 8
    for shift in range(0, 32, width):
        left = (a >> shift).cast(I16 if width == 16 else U8 if kind == "u8s8" else I8)
        total += left.cast(I32) * (b >> shift).cast(I16 if width == 16 else I8).cast(I32)
    return total
