"""Sizes as the CPU templates plan with them."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Dim


def expected(size: Dim) -> int:
    """What to plan for. A symbol that is small now is likely to be larger on another run."""
    return size if isinstance(size, int) else max(E.hint(size), 32)


def round_up(size: Dim, multiple: int) -> Dim:
    return E.ceil_div(size, multiple) * multiple
