"""A rough count of a model's work, by which `backend="auto"` chooses."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.compiler.samples import Shapes, shapes_are_known, with_any_shapes
from edgefuse.compiler.schedule import Compute, Sample
from edgefuse.compiler.tracing import trace_fixed
from edgefuse.errors import Error, NeedsDataError
from edgefuse.graph import Graph
from edgefuse.graph import primitives as P
from edgefuse.program import Workload
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin

_OPERATIONS_PER_BYTE, _LAUNCHES = 40, 100
"""For a model that cannot be traced before it has data. They are about MobileNetV2's."""
_ROUNDS = 16
"""For a loop that ends when its data says so."""


def estimate(origin: Origin, interface: Interface, given: Shapes) -> Workload:
    def traced(sample: Sample) -> Workload:
        stages = trace_fixed(origin.open(), sample).stages
        works = [stage.work for stage in stages if isinstance(stage, Compute)]
        return _total([(1, _count(work)) for work in works if isinstance(work, Graph)])

    stored = interface.stored_shapes if shapes_are_known(interface) else {}
    try:
        return with_any_shapes(interface, {**stored, **given}, traced)
    except (NeedsDataError, Error):
        return Workload(origin.nbytes * _OPERATIONS_PER_BYTE, 0, _LAUNCHES)


def _total(parts: list[tuple[int, Workload]]) -> Workload:
    return Workload(*(sum(times * part[n] for times, part in parts) for n in range(3)))


def _count(graph: Graph) -> Workload:
    parts = []
    for node in graph.nodes:
        op = node.op
        if isinstance(op, P.Loop):
            parts.append((_ROUNDS if op.count is None else E.hint(op.count), _count(op.body)))
        elif not node.output.is_constant and not isinstance(op, P.View):
            operations = E.hint(max((x.size for x in (*node.inputs, node.output)), key=E.hint))
            if isinstance(op, P.Contract):
                operations = 2 * E.hint(node.output.size * E.volume(node.inputs[1].shape[2:]))
            elif isinstance(op, P.BlockProduct):
                operations = 2 * E.hint(node.output.size * node.inputs[0].shape[1])
            floats = operations * node.output.dtype.is_float
            launches = int(not isinstance(op, P.Map | P.Gather | P.Concat))
            parts.append((1, Workload(floats, operations - floats, launches)))
    return _total(parts)
