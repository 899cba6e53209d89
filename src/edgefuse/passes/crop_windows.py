"""Drops the taps of a window that only ever meet padding, as on a very small image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def crop_windows(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _useful_taps(window: P.Window, axis: int, inputs: E.Dim, outputs: E.Dim) -> range:
    size, step, before = window.size[axis], window.dilation[axis], window.before[axis]
    if not (isinstance(inputs, int) and isinstance(outputs, int) and isinstance(before, int)):
        return range(size)
    reach = (outputs - 1) * window.stride[axis]
    first = max(-((reach - before) // step), 0)
    first = min(first, before // step)  # The padding that is left may not be negative.
    return range(first, min((inputs - 1 + before) // step + 1, size)) or range(size)


def _rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    op, y = node.op, node.output
    if not isinstance(op, P.Contract | P.Pool):
        return None
    window, x = op.window, inputs[0]
    taps = [
        _useful_taps(window, n, x.shape[1 + n], y.shape[1 + n]) for n in range(len(window.size))
    ]
    size = tuple(map(len, taps))
    if size == window.size:
        return None
    before = [window.before[n] - kept.start * window.dilation[n] for n, kept in enumerate(taps)]
    dilation = [step if count > 1 else 1 for step, count in zip(window.dilation, size, strict=True)]
    cuts = [slice(None), slice(None), *(slice(kept.start, kept.stop) for kept in taps)]
    weights = [ops.strided_slice(w, cuts) for w in inputs[1:]]
    cropped = replace(op, window=P.Window(size, window.stride, tuple(dilation), tuple(before)))
    return add_node(cropped, [x, *weights], [(y.shape, y.dtype)], node.origin).outputs
