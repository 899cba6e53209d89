"""Scalar expressions and symbolic sizes. Import as `from edgefuse import expr as E`."""

# `node` comes first: it loads the modules that its operators call.
from edgefuse.expr.node import (  # noqa: I001
    FALSE, ONE, TRUE, ZERO, Expr, Operand, const, make, postorder, substitute, transform, var,
    variables,
)  # fmt: skip
from edgefuse.expr.evaluate import evaluate, evaluate_size
from edgefuse.expr.index import (
    coordinate, flatten, from_terms, lane, lane_stride, linear, terms_of, unflatten,
)  # fmt: skip
from edgefuse.expr.scalar import (
    TRANSCENDENTAL, OperandError, as_expr, binary, bitcast, cast, clamp, compare, fma, identity,
    is_nan, maximum, minimum, rescale, select, unary,
)  # fmt: skip
from edgefuse.expr.size import (
    Dim, Shape, Size, agree, at_most, ceil_div, choose, either, exprs, hint, hints, is_empty,
    larger, same, same_shape, shapes_agree, smaller, volume,
)  # fmt: skip
from edgefuse.expr.symbols import LARGEST_SYMBOL, Findings, Symbols, guards_hold, is_symbol, symbol

__all__ = [
    "FALSE", "LARGEST_SYMBOL", "ONE", "TRANSCENDENTAL", "TRUE", "ZERO", "Dim", "Expr", "Findings",
    "Operand", "OperandError", "Shape", "Size", "Symbols", "agree", "as_expr", "at_most", "binary",
    "bitcast", "cast", "ceil_div", "choose", "clamp", "compare", "const", "coordinate", "either",
    "evaluate", "evaluate_size", "exprs", "flatten", "fma", "from_terms", "guards_hold", "hint",
    "hints", "identity", "is_empty", "is_nan", "is_symbol", "lane", "lane_stride", "larger",
    "linear", "make", "maximum", "minimum", "postorder", "rescale", "same", "same_shape", "select",
    "shapes_agree", "smaller", "substitute", "symbol", "terms_of", "transform", "unary",
    "unflatten", "var", "variables", "volume",
]  # fmt: skip
