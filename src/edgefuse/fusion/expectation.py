"""Sizes for choices that would cost much if a symbol turned out larger than is typical."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Dim

_LEAST = 32


def expected(size: Dim) -> int:
    """`size` where no symbol is small. A batch is typically 1, but need not be."""
    if isinstance(size, int):
        return size
    typical = size.symbols.values
    values = {x: int(min(max(typical[x], _LEAST), x.hi)) for x in E.variables(size.expr)}
    return E.evaluate_size(size.expr, values)
