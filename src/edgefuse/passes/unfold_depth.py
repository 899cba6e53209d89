"""Makes a three-dimensional convolution a two-dimensional one, for which a CPU has more kernels.

Each slice of the output is an image of the batch, and the slices under its window are channels:

    y[n, d, h, w, m] = sum(x[n, d + k, h + i, w + j, c] * weights[m, k, i, j, c])
    y[(n, d), h, w, m] = sum(slices[(n, d), h + i, w + j, (k, c)] * weights[m, i, j, (k, c)])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def unfold_depth(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    op, y = node.op, node.output
    if not (isinstance(op, P.Contract) and len(op.window.size) == 3 and inputs[1].is_constant):
        return None
    (x, w), window = inputs, op.window
    batch, depth, *image, groups, channels = x.shape
    if E.as_expr(groups) is not E.ONE or not isinstance(window.before[0], int):
        return None
    taps, slices = window.size[0], y.shape[1]

    def made(op: P.Primitive, shape: Sequence[E.Dim], source: Value) -> Value:
        return add_node(op, [source], [(shape, source.dtype)], node.origin).output

    length = E.larger((slices - 1) * window.stride[0] + window.span(0), window.before[0] + depth)
    padding = P.Pad((0, window.before[0], 0, 0, 0, 0), E.const(op.x_zero, x.dtype))
    padded = made(padding, (batch, length, *x.shape[2:]), x)
    shape = (batch, slices, *image, taps, channels)
    n, d, *pixel, k, c = P.axes_of(shape)
    place = (n, d * window.stride[0] + k * window.dilation[0], *pixel, E.ZERO, c)
    unfolded = made(P.Gather(place), shape, padded)
    images = made(P.Reshape(), (batch * slices, *image, 1, taps * channels), unfolded)
    w = ops.reshape(ops.transpose(w, (0, 1, 3, 4, 2, 5)), (*w.shape[:2], *w.shape[3:5], -1))
    flat = P.Window(window.size[1:], window.stride[1:], window.dilation[1:], window.before[1:])
    result = [((batch * slices, *y.shape[2:]), y.dtype)]
    product = add_node(replace(op, window=flat), [images, w], result, node.origin).output
    return [made(P.Reshape(), y.shape, product)]
