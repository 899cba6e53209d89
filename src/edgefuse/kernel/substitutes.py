"""Stand-ins for single operations and instructions that a GPU's language lacks."""

from __future__ import annotations

from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I32, INDEX, U32, U64
from edgefuse.expr import Expr
from edgefuse.kernel import ir, narrow, rare_functions
from edgefuse.target import Target


def for_operation(x: Expr, target: Target) -> Expr | None:
    """What replaces a node on a GPU; None if it is legal."""
    op, dtype = x.op, x.dtype
    if op in ("div", "sqrt") and dtype is F32 and x.attr is None and not target.rounds_division:
        return _refined(x, target)
    if target.has_math_library or not target.has_work_groups:
        return None
    if dtype is F32 and op in rare_functions.FUNCTIONS:
        return rare_functions.FUNCTIONS[op](*x.args)
    if op == "round":
        whole = E.unary("trunc", a := x.args[0])
        return E.select(abs(a - whole) >= 0.5, E.select(a < 0, whole - 1, whole + 1), whole)
    if op == "clz" and dtype.bits == 64:
        high, low = (x.args[0].cast(U64) >> 32).cast(U32), x.args[0].cast(U32)
        return E.select(high.eq(0), E.unary(op, low) + 32, E.unary(op, high)).cast(dtype)
    if op == "cast" and dtype is F16 and not target.has_feature("rounded-halves"):
        return E.bitcast(narrow.encode(x.args[0], F16), F16)
    return None


def _refined(x: Expr, target: Target) -> Expr:
    """A Newton step makes a rough quotient or root exact wherever the true result is a float, as it
    is at the ties of quantization."""
    rough, top = E.make(x.op, F32, x.args, "rough"), x.args[0]
    factor, slope = (x.args[1], x.args[1]) if x.op == "div" else (rough, rough + rough)
    missed = (E.fma if target.has_fma else _cancelling_fma)(-rough, factor, top)
    step = E.make("div", F32, (missed, slope), "rough")
    return E.select((abs(step) > 0) & (abs(step) < F32.highest), rough + step, rough)


def _cancelling_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """For a product that nearly cancels `c`. Each factor is cut into halves of 12 bits, whose
    products are exact."""
    a1, b1 = (E.bitcast(E.bitcast(x, I32) & -(1 << 12), F32) for x in (a, b))
    return c + a1 * b1 + a1 * (b - b1) + (a - a1) * b1 + (a - a1) * (b - b1)


def for_instructions(block: ir.Block, items: int) -> ir.Block:
    """`block` with no instruction that only PTX has."""
    result: list[ir.Statement] = []
    for x in block:
        if isinstance(x, ir.Instruction) and x.name in ("load_matrices", "load_transposed"):
            result += _loaded_matrices(x, ir.item_id(0, items) % 32)
        elif isinstance(x, ir.If):
            body, otherwise = (for_instructions(part, items) for part in (x.body, x.otherwise))
            result.append(ir.If(x.condition, body, otherwise))
        elif isinstance(x, ir.For | ir.While):
            result.append(replace(x, body=for_instructions(x.body, items)))
        else:
            result.append(x)
    return tuple(result)


def _loaded_matrices(x: ir.Instruction, lane: Expr) -> list[ir.Statement]:
    """Each work-item asks the others where its rows start, and loads its own words."""
    (words,), (at,), (local,) = x.results, x.args, x.buffers
    g, t, statements = lane // 4, lane % 4, list[ir.Statement]()

    def word(row: Expr, column: Expr) -> Expr:
        start = E.make("register", I32, (), f"{words.attr}_row{len(statements)}", lanes=1)
        statements.append(ir.Declare(start, E.const(0, I32)))
        statements.append(ir.Instruction("shuffle", (start,), (at.cast(I32), row)))
        return ir.load(local, start.cast(INDEX) + column, dtype=U32)

    def halves(m: int) -> Expr:
        low, high = (word(8 * m + 2 * t + n, g // 2) >> (g % 2 * 16).cast(U32) for n in (0, 1))
        return low & 0xFFFF | high << 16

    parts = [word(8 * m + g, t) if x.name == "load_matrices" else halves(m) for m in range(4)]
    return [*statements, ir.Assign(words, ir.joined(parts).cast(I32))]
