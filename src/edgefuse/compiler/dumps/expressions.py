"""Expressions in the usual notation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, DType
from edgefuse.expr import Expr

_INFIX = {
    "or": ("|", 1), "xor": ("^", 2), "and": ("&", 3), "lt": ("<", 4), "le": ("<=", 4),
    "eq": ("==", 4), "shl": ("<<", 5), "shr": (">>", 5), "add": ("+", 6), "sub": ("-", 6),
    "mul": ("*", 7), "product": ("*", 7), "div": ("/", 7), "floordiv": ("//", 7), "mod": ("%", 7),
}  # fmt: skip
_SUM, _PRODUCT, _ATOM = 6, 7, 9
_LONGEST_REPEATED = 32
"""Characters. A longer part that is used twice gets a name, so that text grows no faster than the
expression does."""


def type_text(dtype: DType, shape: Iterable[E.Dim]) -> str:
    return f"{dtype}[{', '.join(text(size) for size in E.exprs(shape))}]"


def text(root: Expr, names: Mapping[Expr, str] | None = None) -> str:
    """`names` stand for variables."""
    nodes = list(E.postorder([root]))
    uses = dict.fromkeys(nodes, 0)
    for node in nodes:
        for arg in node.args:
            uses[arg] += 1
    done: dict[Expr, tuple[str, int]] = {x: (name, _ATOM) for x, name in (names or {}).items()}
    shared: list[str] = []
    for node in nodes:
        if node not in done:
            done[node] = _spelled(node, [done[arg] for arg in node.args])
            if uses[node] > 1 and len(done[node][0]) > _LONGEST_REPEATED:
                shared.append(f"${len(shared)} = {done[node][0]}")
                done[node] = f"${len(shared) - 1}", _ATOM
    return done[root][0] + (f" where {', '.join(shared)}" if shared else "")


def _within(part: tuple[str, int], level: int) -> str:
    return part[0] if part[1] >= level else f"({part[0]})"


def _spelled(x: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    plain = [words for words, _ in args]
    if x.op in _INFIX:
        sign, level = _INFIX[x.op]
        sign = x.op if x.dtype is BOOL and x.op in ("and", "or") else sign
        rest = [_within(arg, level + 1) for arg in args[1:]]
        return f" {sign} ".join([_within(args[0], level), *rest]), level
    match x.op:
        case "const":
            return (f"{x.value:.7g}" if x.dtype.is_float else str(x.value)), _ATOM
        case "var" | "register":
            return (x.attr[0] if x.op == "var" else x.attr), _ATOM
        case "lane":
            return f"[0..{x.lanes - 1}]", _ATOM
        case "sum":
            return _sum(x, args)
        case "load":
            mask = "" if x.args[1] is E.TRUE else f" if {plain[1]}"
            return f"{x.attr.name}[{plain[0]}{mask}]", _ATOM
        case "neg" | "not":
            return f"{'-' if x.op == 'neg' else '~'}{_within(args[0], _ATOM)}", _PRODUCT + 1
        case "shuffle":
            plain.append(str(list(x.attr)))
    name = {"cast": x.dtype.name, "bitcast": f"as_{x.dtype.name}"}.get(x.op, x.op)
    return f"{name}({', '.join(plain)})", _ATOM


def _sum(x: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    """Terms go from the largest stride to the smallest, as an index is usually written."""
    coefficients, constant = x.attr
    terms = [
        (k, _within(arg, _PRODUCT) + (f" * {abs(k)}" if abs(k) != 1 else ""))
        for k, arg in sorted(zip(coefficients, args, strict=True), key=lambda t: (-t[0], t[1]))
    ]
    terms += [(constant, str(abs(constant)))] * bool(constant)
    joined = "".join(f" {'+-'[k < 0]} {term}" for k, term in terms)
    words = joined[3:] if terms[0][0] > 0 else f"-{joined[3:]}"
    return words, _SUM if len(terms) > 1 else _PRODUCT
