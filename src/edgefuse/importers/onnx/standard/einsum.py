"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, broadcast_shapes, stretch
from edgefuse.importers.onnx.registry import operator


@dataclass(frozen=True)
class _Term:
    """A tensor with a distinct label for each axis."""

    x: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        return ops.transpose(self.x, [self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[str]) -> _Term:
        gone = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = ops.reduce("add", self.x, gone, keepdims=False)
        return _Term(total, [label for label in self.labels if label in kept])


def _labels(text: str, ellipsis: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, which is how they broadcast."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise ModelError(f'"{text}" is not a term of an equation')
    before, dots, after = text.partition("...")
    return [*before, *(map(str, range(-ellipsis, 0)) if dots else ()), *after]


def _diagonal(x: Value, labels: list[str], sizes: dict[str, Dim]) -> _Term:
    """`x` with one axis for each label, less those along which it only broadcasts."""
    x = stretch(x, tuple(sizes[label] for label in labels))
    own = {label: x.shape[labels.index(label)] for label in labels}
    distinct = [n for n, size in own.items() if E.same(sizes[n], 1) or not E.same(size, 1)]
    shape = [sizes[label] for label in distinct]
    if len(set(labels)) == len(labels):
        return _Term(ops.reshape(x, shape), distinct)
    if not E.shapes_agree(x.shape, [own[label] for label in labels]):
        raise ModelError(f"a tensor of shape {x.shape} has no such diagonal")
    places = [distinct.index(label) if label in distinct else None for label in labels]
    picked = ops.gather(
        x, shape, [], lambda at, _: [E.ZERO if n is None else at[n] for n in places]
    )
    return _Term(picked, distinct)


def _product(a: _Term, b: _Term, kept: set[str], sizes: dict[str, Dim]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, *groups: list[str]) -> Value:
        extents = [E.volume(sizes[label] for label in group) for group in groups]
        return ops.reshape(term.arranged([label for group in groups for label in group]), extents)

    left, right = matrices(a, batch, rows, inner), matrices(b, batch, inner, columns)
    product = ops.matmul(left, right, dtype=left.dtype) if inner else left * right
    labels = [*batch, *rows, *columns]
    return _Term(ops.reshape(product, [sizes[label] for label in labels]), labels)


@operator("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(inputs):
        raise ModelError(f'"{equation}" does not have {len(inputs)} operands')
    sizes: dict[str, Dim] = {}
    labelled = []
    for x, text in zip(inputs, texts, strict=True):
        labels = _labels(text, x.ndim - len(text) + 3)
        if len(labels) != x.ndim:
            raise ModelError(f'"{text}" does not fit shape {x.shape}')
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
        labelled.append((ops.widened(x), labels))
    if not arrow:
        once = [n for n, count in Counter(left).items() if count == 1 and n.isalpha()]
        right = "..." + "".join(sorted(once))
    wanted = _labels(right, sum(not label.isalpha() for label in sizes))
    if len(set(wanted)) != len(wanted) or not set(wanted) <= set(sizes):
        raise ModelError(f'the result of "{equation}" has a label that is unknown or repeats')
    result, *terms = (_diagonal(x, labels, sizes) for x, labels in labelled)
    while terms:
        term = terms.pop(0)
        later = {label for other in terms for label in other.labels}
        result = _product(result, term, {*wanted, *later}, sizes)
    return ops.cast(result.summed(wanted).arranged(wanted), inputs[0].dtype)
