"""Sizes as the CPU templates plan with them."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Dim


def round_up(size: Dim, multiple: int) -> Dim:
    return E.ceil_div(size, multiple) * multiple
