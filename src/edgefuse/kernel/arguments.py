"""Hands a kernel its sizes ready-made, so that kernels that differ only in symbols become equal.

A detector that filters each of 90 classes has 90 symbols, and the same few kernels for each:

    for n in range(min(s41, 300)): out[min(s0, 300) + ... + min(s40, 300) + n] = in[n]

With the sizes as arguments, one kernel serves all classes:

    for n in range(size0): out[size1 + n] = in[n]
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import INDEX
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir

_FEW_SYMBOLS = 8
"""A model's first symbols keep their names, which a reader also finds in its tensors' shapes."""
_MOST_GROUPS = (1 << 31) - 1


def with_size_arguments(kernel: ir.Kernel) -> tuple[ir.Kernel, tuple[Expr, ...]]:
    """The kernel to print, and what a launch passes for each of its `symbols`."""
    if all(int(symbol.attr[0][1:]) < _FEW_SYMBOLS for symbol in kernel.symbols):
        return kernel, kernel.symbols
    rewriter = _Rewriter()
    body, comment = rewriter.block(kernel.body), kernel.comment
    for size, argument in sorted(rewriter.arguments.items(), key=lambda pair: -len(repr(pair[0]))):
        comment = re.sub(rf"{re.escape(repr(size))}(?!\d)", repr(argument), comment)
    arguments = tuple(rewriter.arguments.values())
    return replace(kernel, comment=comment, symbols=arguments, body=body), tuple(rewriter.arguments)


def with_grid_check(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel with one more argument: the number of work-groups that are to do anything."""
    group, count = (E.var(name, bounds=(0, _MOST_GROUPS)) for name in ("group0", "groups"))
    body = (ir.If(group < count, kernel.body),)
    return replace(kernel, symbols=(*kernel.symbols, count), body=body)


def with_folded_grid(kernel: ir.Kernel, row: int) -> ir.Kernel:
    """The kernel for a grid that is cut into rows of this many work-groups, along a second axis."""

    def renamed(x: Expr) -> Expr:
        is_place = x.op == "var" and x.attr[0] == "group0"
        return E.var("group", bounds=x.attr[1], below=x.attr[2]) if is_place else x

    done: dict[Expr, Expr] = {}
    body = ir.map_expressions(kernel.body, lambda x: E.transform(x, done, renamed))
    place = ir.group_id(0, E.const(row)) + ir.group_id(1, E.const(_MOST_GROUPS // row)) * row
    return replace(kernel, body=(ir.Let(E.var("group"), place), *body))


class _Rewriter:
    def __init__(self) -> None:
        self.arguments: dict[Expr, Expr] = {}
        self._sizes: set[Expr] = set()
        """Expressions of symbols alone. Each is rewritten only when something else uses it."""
        self._done: dict[Expr, Expr] = {}

    def block(self, block: ir.Block) -> ir.Block:
        return _renamed(ir.map_expressions(block, self._rewrite))

    def _rewrite(self, root: Expr) -> Expr:
        for x in E.postorder([root], self._done):
            is_arithmetic = x.dtype is INDEX and x.op in ("const", "sum", "product", "min", "max")
            if E.is_symbol(x) or (is_arithmetic and self._sizes.issuperset(x.args)):
                self._sizes.add(x)
            elif x.op in ("sum", "product"):
                self._done[x] = self._polynomial(x)
            else:
                self._done[x] = rebuild(x, tuple(map(self._of, x.args))) if x.args else _plain(x)
        return self._of(root)

    def _of(self, x: Expr) -> Expr:
        return self._argument(x) if x in self._sizes else self._done[x]

    def _polynomial(self, x: Expr) -> Expr:
        """Terms that differ only in their sizes share an argument."""
        terms, constant = E.terms_of(x)
        sizes: dict[tuple[Expr, ...], Expr] = defaultdict(lambda: E.ZERO)
        for atom, k in terms.items():
            factors = atom.args if atom.op == "product" else (atom,)
            others = tuple(factor for factor in factors if factor not in self._sizes)
            sizes[others] += math.prod(filter(self._sizes.__contains__, factors), start=E.const(k))
        parts = (
            math.prod(map(self._of, others), start=self._argument(size))
            for others, size in sizes.items()
        )
        return sum(parts, E.const(constant))

    def _argument(self, size: Expr) -> Expr:
        """A common factor stays in the kernel, where it shows how an address is aligned."""
        terms, constant = E.terms_of(size)
        if not terms:
            return size
        factor = math.gcd(*terms.values()) * (-1 if max(terms.values()) < 0 else 1)
        size = E.from_terms({atom: k // factor for atom, k in terms.items()})
        if size not in self.arguments:
            high = max(size.hi, E.LARGEST_SYMBOL)
            bounds = (0 if size.lo >= 0 else min(size.lo, -high), high)
            self.arguments[size] = E.var(f"size{len(self.arguments)}", bounds=bounds)
        return self.arguments[size] * factor + constant


def _plain(x: Expr) -> Expr:
    """A variable without its symbolic bound."""
    if x.op != "var" or x.attr[2] is None:
        return x
    return E.var(x.attr[0], x.dtype, lanes=x.lanes, bounds=x.attr[1])


def _renamed(block: ir.Block) -> ir.Block:
    """`block`, with `_plain` variables where it defines them."""

    def statement(old: ir.Statement) -> ir.Statement:
        match old:
            case ir.Let():
                return replace(old, name=_plain(old.name))
            case ir.For():
                return replace(old, name=_plain(old.name), body=_renamed(old.body))
            case ir.While():
                return replace(old, body=_renamed(old.body))
            case ir.If():
                return replace(old, body=_renamed(old.body), otherwise=_renamed(old.otherwise))
        return old

    return tuple(map(statement, block))
