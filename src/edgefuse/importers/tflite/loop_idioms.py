"""How TensorFlow's converter spells loops, recognised so that they stay on the device.

List updates and counters come with `tf.map_fn`, and with each Keras recurrent layer that has no
builtin.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgefuse.importers.tflite.parsing import Operation, Subgraph
from edgefuse.importers.tflite.registry import known_operators
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.operators import Growth

Operands = Sequence["Tensor | None"]


class _Sources:
    """What computes each tensor of a sub-graph."""

    def __init__(self, graph: Subgraph) -> None:
        self.operations: Mapping[Tensor | None, Operation] = {
            y: operation for operation in graph.operations for y in operation.outputs
        }

    def operands(self, tensor: Tensor | None, operator: str, count: int) -> Operands:
        """The `count` inputs of the plain `operator` that computes `tensor`; else all None."""
        found = self.operations.get(tensor)
        if found is None or (found.operator, len(found.inputs)) != (operator, count):
            return [None] * count
        layout = known_operators()[operator].options
        options = layout and layout.of(found.table)
        if any(getattr(options, name, 0) for name in ("axis", "fused_activation_function")):
            return [None] * count
        return found.inputs

    def predecessor(self, tensor: Tensor | None) -> Tensor | None:
        """The int32 that `tensor` is one more than."""
        x, one = self.operands(tensor, "ADD", 2)
        return x if _is_filled_with(one, 1) and one and not one.shape else None

    def leading(self, vector: Tensor | None, rest: int) -> tuple[Tensor | None, Tensor | None]:
        """For the vector `[n, rest, rest, ...]`: `n`, and `[n]`."""
        first, others = self.operands(vector, "CONCATENATION", 2)
        first = first if _is_filled_with(others, rest) else None
        return self.operands(first, "RESHAPE", 2)[0], first


def _is_filled_with(tensor: Tensor | None, number: int) -> bool:
    if tensor is None or tensor.data is None or tensor.type != "int32" or tensor.sparsity:
        return False
    return bool((tensor.data[: tensor.stored_bytes].view(np.int32) == number).all())


def with_list_updates(graph: Subgraph) -> Sequence[Operation]:
    """The operations, with each `concat(rows[:n], row, rows[n + 1:])` as an update of row `n`.

    The two slices change shape from step to step, which would unroll the loop around them.
    """
    sources, operations = _Sources(graph), []
    slices: set[Tensor | None] = set()
    for operation in graph.operations:
        update = _list_update(operation, sources)
        operations += update or [operation]
        slices.update(operation.inputs[::2] if update else ())
    slices -= {*graph.outputs, *(x for operation in operations for x in operation.inputs)}
    return [operation for operation in operations if slices.isdisjoint(operation.outputs)]


def _list_update(join: Operation, sources: _Sources) -> list[Operation]:
    head, row, tail = sources.operands(next(iter(join.outputs), None), "CONCATENATION", 3)
    rows, origin, head_sizes = sources.operands(head, "SLICE", 3)
    same_rows, tail_start, tail_sizes = sources.operands(tail, "SLICE", 3)
    (n, as_vector), (following, _) = sources.leading(head_sizes, -1), sources.leading(tail_start, 0)
    if not (
        rows and row and n and tail_start
        and rows is same_rows
        and n is sources.predecessor(following)
        and row.signature[:1] == (1,)
        and row.is_quantized_like(join.outputs[0])
        and rows.is_quantized_like(join.outputs[0])
        and _is_filled_with(origin, 0)
        and _is_filled_with(tail_sizes, -1)
    ):  # fmt: skip
        return []
    start, vector = replace(tail_start), sources.operations[tail_start]
    return [
        replace(vector, inputs=(as_vector, vector.inputs[1]), outputs=(start,)),
        # Nothing reads this row, but taking it checks `n`, which the update would clamp.
        replace(join, operator="GATHER", inputs=(rows, n), outputs=(replace(row),)),
        replace(join, operator="DYNAMIC_UPDATE_SLICE", inputs=(rows, row, start)),
    ]


def counters(body: Subgraph) -> list[int]:
    """The positions of the loop's scalars that each step raises by one."""
    sources, pairs = _Sources(body), zip(body.inputs, body.outputs, strict=True)
    return [n for n, (x, y) in enumerate(pairs) if not x.shape and sources.predecessor(y) is x]


def growing_tensors(body: Subgraph, condition: Subgraph) -> dict[int, Growth]:
    """By position, the loop's tensors that nothing reads but a concatenation for the next step."""
    graphs, sources, found = (body, condition), _Sources(body), {}
    uses = Counter(x for graph in graphs for each in graph.operations for x in each.inputs)
    uses.update([*body.outputs, *condition.outputs])
    for n, (x, y, tested) in enumerate(
        zip(body.inputs, body.outputs, condition.inputs, strict=False)
    ):
        join = sources.operations.get(y)
        if join is None or join.operator != "CONCATENATION" or not x.is_quantized_like(y):
            continue
        layout = known_operators()[join.operator].options
        is_end = x in (*join.inputs[:1], *join.inputs[-1:])
        if layout and is_end and (uses[x], uses[y], uses[tested]) == (1, 1, 0):
            found[n] = Growth(layout.of(join.table).axis, at_front=x is not join.inputs[0])
    return found


def upper_bounds(condition: Subgraph) -> list[tuple[int, Tensor]]:
    """If the condition is only that some inputs are below limits: each one's position and limit."""
    sources, bounds = _Sources(condition), []
    both = sources.operands(condition.outputs[0], "LOGICAL_AND", 2)
    for test in both if any(both) else condition.outputs:
        x, limit = sources.operands(test, "LESS", 2)
        if x not in condition.inputs or limit is None or limit in sources.operations:
            return []
        bounds.append((condition.inputs.index(x), limit))
    return bounds
