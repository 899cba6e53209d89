"""StableHLO's operators over windows and blocks, and the builtin that stands in for one."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, I64, U8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import exactly, paired
from edgefuse.importers.tflite.operators.padding import dilated, padded
from edgefuse.importers.tflite.registry import Options, operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node

_BODIES: dict[str, P.ReduceKind] = {
    "ADD": "add", "MUL": "mul", "MULTIPLY": "mul", "MINIMUM": "min", "MAXIMUM": "max",
    "AND": "min", "OR": "max", "LOGICAL_AND": "min", "LOGICAL_OR": "max",
}  # fmt: skip
_FUNCTIONS: dict[int, P.ReduceKind] = {1: "add", 2: "mul", 3: "min", 4: "max", 5: "min", 6: "max"}
_BODY_NOTE = "its body is one sum, product, minimum or maximum"


def _kind_of(node: Node, body: int) -> P.ReduceKind:
    """What the sub-graph `body` does with its two arguments."""
    graph = node.tracer.subgraph(body)
    names = [operation.operator.removeprefix("STABLEHLO_") for operation in graph.operations]
    if (
        len(names) != 1
        or names[0] not in _BODIES
        or set(graph.operations[0].inputs) != set(graph.inputs)
        or (names[0] in ("AND", "OR") and node.output.dtype is not BOOL)
    ):
        raise ModelError(f"its body must be one sum, product, minimum or maximum, not {names}")
    return _BODIES[names[0]]


def _pooled(kind: P.ReduceKind, x: Value, start: Value, *window: Sequence[Dim]) -> Value:
    """`window` is the size, the stride and the dilation, each for every axis."""
    size, stride, dilation = ([int(n) for n in part] for part in window)
    paired("its axes, window sizes, strides and dilations", x.shape, size, stride, dilation)
    if x.dtype is BOOL:
        return ops.cast(_pooled(kind, ops.cast(x, U8), ops.cast(start, U8), *window), BOOL)
    # An outer axis that the window leaves alone is a batch or channels, which kernels like best.
    alone = [(a, b) == (1, 1) for a, b in zip(size, stride, strict=True)]
    batch, channels = (int(x.ndim > 2 and alone[n]) for n in (0, -1))
    added = [0] * (1 - batch) + [-1] * (1 - channels)
    size, stride, dilation = (p[batch : x.ndim - channels] for p in (size, stride, dilation))
    pooled = ops.pool(kind, ops.expand_dims(x, added), size, stride=stride, dilation=dilation)
    return ops.binary(kind, ops.squeeze(pooled, added), ops.reshape(start, ()))


@operator("REDUCE_WINDOW", Options("ReduceWindowOptions", 20, "reduce_function:i32", second=True))
def reduce_window(node: Node, x: Value, start: Value, *window: Value) -> Value:
    function = node.options.reduce_function
    if function not in _FUNCTIONS:
        raise ModelError(f"its function {function} is unknown")
    sizes = map(ops.sizes_of, exactly(3, window, "inputs for the window"))
    return _pooled(_FUNCTIONS[function], x, start, *sizes)


@operator(
    "STABLEHLO_REDUCE_WINDOW",
    stablehlo_options(
        "ReduceWindow",
        13,
        "window_dimensions:[i64] window_strides:[i64] base_dilations:[i64] "
        "window_dilations:[i64] padding:[i64] body_subgraph_index:i32",
    ),
    note=_BODY_NOTE,
)
def padded_reduce_window(node: Node, x: Value, start: Value) -> Value:
    options = node.options
    stride, base, dilation = (
        part.tolist() or [1] * x.ndim
        for part in (options.window_strides, options.base_dilations, options.window_dilations)
    )
    flat = options.padding.tolist()
    pads = paired("the amounts before and after", flat[::2], flat[1::2]) or [(0, 0)] * x.ndim
    x = padded(dilated(x, base, start), pads, start)
    kind = _kind_of(node, options.body_subgraph_index)
    return _pooled(kind, x, start, options.window_dimensions, stride, dilation)


@operator(
    "STABLEHLO_REDUCE",
    stablehlo_options("Reduce", 6, "dimensions:[i64] body_subgraph_index:i32"),
    note=_BODY_NOTE,
)
def reduce(node: Node, x: Value, start: Value) -> Value:
    kind = _kind_of(node, node.options.body_subgraph_index)
    total = ops.reduce(kind, x, node.options.dimensions.tolist(), keepdims=False)
    return ops.binary(kind, total, ops.reshape(start, ()))


def _starts(
    indices: Value, vector_axis: int, targets: Sequence[int], window_axes: Sequence[int]
) -> tuple[dict[int, Value], E.Shape]:
    """The start on each axis of `targets`, with unit `window_axes`; and the shape of each."""
    if vector_axis == indices.ndim:
        indices = ops.expand_dims(indices, [-1])
    vectors = ops.expand_dims(ops.move_axis(indices, vector_axis, -1), window_axes)
    starts = paired("the indexed axes and the parts of an index", targets, ops.unstack(vectors, -1))
    return dict(starts), vectors.shape[:-1]


def _window_axes(rank: int, dropped: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """For each axis of the operand that is not `dropped`, the one of `axes` that runs along it."""
    kept = [axis for axis in range(rank) if axis not in dropped]
    return dict(paired("the axes that are kept and the window's axes", kept, axes))


@operator(
    "STABLEHLO_GATHER",
    stablehlo_options(
        "Gather",
        16,
        "offset_dims:[i64] collapsed_slice_dims:[i64] start_index_map:[i64] index_vector_dim:i64 "
        "slice_sizes:[i64]",
    ),
)
def gather(node: Node, x: Value, indices: Value) -> Value:
    options = node.options
    offsets, sizes = options.offset_dims.tolist(), options.slice_sizes.tolist()
    targets = options.start_index_map.tolist()
    starts, shape = _starts(indices, options.index_vector_dim, targets, offsets)
    along = _window_axes(x.ndim, options.collapsed_slice_dims, offsets)
    if any(
        not 0 <= size <= extent
        for size, extent in paired("its slice sizes and axes", sizes, x.shape)
    ):
        raise ModelError(f"slices of shape {tuple(sizes)} do not fit shape {x.shape}")
    for axis, offset in along.items():
        shape = ops.with_axis(shape, offset, sizes[axis])

    def locate(at: P.Index, firsts: Sequence[Expr]) -> list[Expr]:
        first = dict(zip(starts, firsts, strict=True))
        return [
            E.clamp(first.get(axis, E.ZERO), 0, x.shape[axis] - sizes[axis])
            + (at[along[axis]] if axis in along else 0)
            for axis in range(x.ndim)
        ]

    return ops.gather(x, shape, list(starts.values()), locate)


@operator(
    "STABLEHLO_SCATTER",
    stablehlo_options(
        "Scatter",
        7,
        "indices_are_sorted:bool update_window_dims:[i64] inserted_window_dims:[i64] "
        "scatter_dims_to_operand_dims:[i64] index_vector_dim:i64 unique_indices:bool "
        "update_computation_subgraph_index:i32",
    ),
    note="its body replaces, or is one sum, product, minimum or maximum",
)
def scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    options, body = node.options, node.options.update_computation_subgraph_index
    windows = options.update_window_dims.tolist()
    targets = options.scatter_dims_to_operand_dims.tolist()
    starts, _ = _starts(ops.cast(indices, I64), options.index_vector_dim, targets, windows)
    along = _window_axes(x.ndim, options.inserted_window_dims, windows)
    flat, inside = ops.full((), 0, I64), ops.full((), True, BOOL)
    for axis, extent in enumerate(x.shape):
        place = starts.get(axis, ops.full((), 0, I64))
        if axis in along:
            place += ops.iota(updates.shape, ops.axis_of(along[axis], updates.ndim), I64)
        flat, inside = flat * extent + place, inside & (place >= 0) & (place < extent)
    # An update that falls outside is dropped: it goes to a spare element.
    result = ops.scatter(
        ops.pad(ops.reshape(x, [x.size]), [(0, 1)]),
        updates,
        [ops.where(inside, flat, x.size)],
        lambda _, places: places,
        _kind_of(node, body) if node.tracer.subgraph(body).operations else "set",
    )
    return ops.reshape(ops.slice_axis(result, 0, 0, -1), x.shape)
