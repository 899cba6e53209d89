"""Views, joins, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.scope import Scope, shape_of
from edgefuse.exporters.tosa.steps import Ref, Shape
from edgefuse.exporters.tosa.storage import offset_of, stored_type
from edgefuse.expr import Expr
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P


def _shared_type(scope: Scope, values: Sequence[Value]) -> str:
    """Values of one dtype differ only as INT32 and INT64, whose names sort by width."""
    return max(stored_type(scope[value]) for value in values)


def view(scope: Scope, node: Node, op: P.View) -> None:
    (x,), shape = node.inputs, shape_of(node.output)
    if isinstance(op, P.Broadcast):
        scope[node.output] = scope[x]
        return
    ref, bounds = scope.stored(x), scope.bounds(x)
    if isinstance(op, P.Reshape):
        wide = scope.elements.tensor(scope[x]).type == "INT48"  # It waits for its RESCALE.
        ref = S.reshape(scope.stored(x, "INT48") if wide else ref, shape)
    elif isinstance(op, P.Transpose):
        ref = S.transpose(ref, op.perm)
    elif isinstance(op, P.Slice):
        ref = _slice(ref, E.hints(op.starts), op.steps, shape)
    else:
        assert isinstance(op, P.Pad)
        bounds = min(bounds[0], op.fill.value), max(bounds[1], op.fill.value)
        fill = op.fill.value - offset_of(x.dtype)
        if stored_type(op.fill) > ref.type:
            ref = S.convert(ref, stored_type(op.fill))
        if 0 in ref.shape:
            ref = S.broadcast(S.constant(fill, ref.type), shape)
        ref = S.pad(ref, E.hints(op.before), shape, fill)
    scope.bind(node.output, ref, bounds)


def _slice(x: Ref, starts: Shape, strides: Shape, shape: Shape) -> Ref:
    plain = [stride == 1 for stride in strides]
    x = S.crop(
        x,
        [start * taken for start, taken in zip(starts, plain, strict=True)],
        tuple(new if taken else old for old, new, taken in zip(x.shape, shape, plain, strict=True)),
    )
    for axis, stride in enumerate(strides):
        if stride != 1:
            x = S.every(x, axis, starts[axis], shape[axis], stride)
    return x


def concat(scope: Scope, node: Node, op: P.Concat) -> None:
    type = _shared_type(scope, node.inputs)
    joined = S.concat([scope.stored(x, type) for x in node.inputs], op.axis)
    scope.bind(node.output, joined, scope.bounds(*node.inputs))


@dataclass(frozen=True)
class _Rows:
    """An index as TOSA has them: `positions` picks among the rows of `(batch, rows, length)`."""

    position: Expr
    positions: Ref
    shape: Shape

    @property
    def picked(self) -> Shape:
        return (*self.positions.shape, self.shape[2])


def _rows(scope: Scope, node: Node, index: P.Index, first: int, over: Value) -> _Rows:
    """Leading axes that the index passes on become the batch, and trailing ones the row."""
    data, shape, axes = shape_of(node.inputs[0]), shape_of(over), P.axes_of(over.shape)
    parts = [scope.substituted(x, node, first, over) for x in index]
    extents = [S.with_rank(scope.elements.tensor(x), len(shape)).shape for x in parts]
    shared, lead, trail = min(len(data), len(shape)), 0, 0

    def passed_on(axis: int) -> bool:
        return index[axis] is axes[axis] and data[axis] == shape[axis]

    while trail < shared and passed_on(-1 - trail):
        if sum(extent[-1 - trail] > 1 for extent in extents) > 1:
            break
        trail += 1
    while lead + trail < shared and passed_on(lead):
        lead += 1
    middle, outer = slice(lead, len(data) - trail), shape[: len(shape) - trail]
    position = E.flatten(parts[middle], E.exprs(data[middle]))
    positions = S.with_rank(scope.elements.held(position, "INT32"), len(shape))
    batch, count = math.prod(data[:lead]), math.prod(outer[lead:])
    leading = outer[:lead] if math.prod(positions.shape[:lead]) > 1 else (1,) * lead
    positions = S.broadcast(positions, (*leading, *outer[lead:], *[1] * trail))
    positions = S.tile(S.reshape(positions, (math.prod(leading), count)), (batch, count))
    return _Rows(
        position, positions, (batch, math.prod(data[middle]), math.prod(shape[len(outer) :]))
    )


def _as_numbers(x: Ref) -> Ref:
    """GATHER and SCATTER take no BOOL."""
    return S.convert(x, "INT8") if x.type == "BOOL" else x


def _gather_rows(values: Ref, rows: _Rows, shape: Shape) -> Ref:
    source = _as_numbers(S.reshape(values, rows.shape))
    picked = S.step("GATHER", [source, rows.positions], source.type, rows.picked)
    return S.reshape(S.convert(picked, values.type), shape)


def scatter_rows(values: Ref, positions: Ref, updates: Ref) -> Ref:
    inputs = [_as_numbers(values), positions, _as_numbers(updates)]
    return S.convert(S.step("SCATTER", inputs, inputs[0].type, values.shape), values.type)


def gather(scope: Scope, node: Node, op: P.Gather) -> None:
    values, shape = scope.stored(node.inputs[0]), shape_of(node.output)
    rows = _rows(scope, node, op.index, 1, node.output)
    if values.data is not None and values.type == "INT8" and rows.shape == (1, 256, 1):
        x = scope.whole(rows.position.cast(I32) - 128, "INT8", node.output)
        ref = S.step("TABLE", [x, S.reshape(values, (256,))], "INT8", shape)
    else:
        ref = _gather_rows(values, rows, shape)
    scope.bind(node.output, ref, scope.bounds(node.inputs[0]))


def _never_repeats(positions: Ref) -> bool:
    if repeated := positions.made_by("TILE"):
        positions = repeated.inputs[0] if repeated.inputs[0].shape[1] > 1 else positions
    if positions.data is None:
        return positions.shape[1] == 1
    return all(len(set(row)) == len(row) for row in positions.data.tolist())


def scatter(scope: Scope, node: Node, op: P.Scatter) -> None:
    data, updates = node.inputs[:2]
    type, rows = _shared_type(scope, (data, updates)), _rows(scope, node, op.index, 2, updates)
    values, changes = scope.stored(data, type), scope.stored(updates, type)
    if not op.unique and not _never_repeats(rows.positions):
        reason = "a scatter whose indices may repeat"
        scope.bind(node.output, S.refused(reason, [values, changes], type, values.shape))
        return
    if op.kind != "set":
        old = _gather_rows(values, rows, changes.shape)
        combined = Value(updates.shape, data.dtype)
        present = scope.loaded(old, data.dtype, scope.bounds(data))
        scope[combined] = E.binary(op.kind, present, scope[updates])
        updates, type = combined, _shared_type(scope, (data, combined))
        values, changes = scope.stored(data, type), scope.stored(updates, type)
    result = scatter_rows(
        S.reshape(values, rows.shape), rows.positions, S.reshape(changes, rows.picked)
    )
    scope.bind(node.output, S.reshape(result, values.shape), scope.bounds(data, updates))
