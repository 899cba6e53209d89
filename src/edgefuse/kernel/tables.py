"""Look-ups in a table of 256 bytes, which AVX-512 holds in four registers and permutes."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.target import Target

_LANES = 16


def in_registers(load: Expr, target: Target) -> Expr | None:
    """What replaces a vector load from such a table, which would otherwise go lane by lane."""
    (index, valid), table = load.args, load.attr
    if not (
        target.lanes == _LANES
        and target.triple
        and (table.size, load.dtype.bits, table.dtype) == (256, 8, load.dtype)
        and load.dtype.is_integer
        and valid is E.TRUE
        and load.lanes > 2
        and E.lane_stride(index) is None
    ):
        return None
    terms, constant = E.terms_of(index)
    position = E.const(constant, I32)
    for atom, k in terms.items():
        position += (atom.args[0] if atom.op == "cast" else atom).cast(I32) * k
    words = [ir.load(table, n * _LANES + E.lane(_LANES), dtype=I32) for n in range(4)]

    def sixteen(first: int) -> Expr:
        at = ir.shuffle(position, [min(first + n, load.lanes - 1) for n in range(_LANES)])
        low, high = (E.make("permute", I32, (words[n], at >> 2, words[n + 1])) for n in (0, 2))
        return E.select(at < 128, low, high) >> ((at & 3) << 3)

    parts = [sixteen(first) for first in range(0, load.lanes, _LANES)]
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [ir.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
    return ir.shuffle(parts[0], range(load.lanes)).cast(load.dtype)
