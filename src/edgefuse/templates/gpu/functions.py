"""Cheaper functions for the results of a product whose operands were rounded to halves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.kernel.functions import polynomial

_ERFC = (-1.627889, -0.91850936, -0.14866562, 0.029590042, -0.0029441577)
"""`log2(erfc(x)) / x`, as a polynomial that gives erf to within 1e-6."""


@contextmanager
def quick_functions(builder: Builder) -> Iterator[None]:
    """What is written within it takes them in place of the library's."""
    with builder.withheld() as statements:
        yield
    for statement in ir.map_expressions(tuple(statements), lambda x: E.transform(x, {}, _quick)):
        builder.emit(statement)


def _quick(x: Expr) -> Expr:
    if x.op != "erf" or x.dtype is not F32:
        return x
    size = E.unary("abs", x.args[0])
    y = 1 - ir.quick("exp2", size * polynomial(size, _ERFC))
    return E.select(x.args[0] < 0, -y, y)
