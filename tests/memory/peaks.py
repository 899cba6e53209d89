"""A plan's memory, worked out again from its tensors and from the model's own nodes."""

from collections import Counter

import edgefuse as ef
from edgefuse import expr as E
from edgefuse.api.inspection import model_file
from edgefuse.api.samples import with_any_shapes, with_zeros
from edgefuse.graph import Trace, Value, ancestors, tracing
from edgefuse.graph import primitives as P
from edgefuse.runtime.cpu import CpuDriver


class Planning(CpuDriver):
    """Takes a model as far as its plan, for any target, and generates no machine code."""

    def compile(self, codes):
        return b""

    def load(self, binary, codes):
        return None

    def record(self, module, calls, ports, threads):
        return None


def planned(source, target, **options):
    return ef.load(source, ef.Device(Planning(target)), cache=False, **options)


def peak_of(spans):
    """From (first, last, nbytes)."""
    live = Counter()
    for first, last, nbytes in spans:
        live.update(dict.fromkeys(range(first, last + 1), nbytes))
    return max(live.values(), default=0)


def in_arena(plan):
    return [t for t in plan.tensors if t.role == "auxiliary" and t.parent is None]


def live_peak(plan):
    return peak_of((*t.lifetime, t.nbytes) for t in in_arena(plan))


def unfused_peak(model):
    """With every node of the file run by itself, in the file's order, and nothing in place."""
    file, interface = model_file(model), model._engine.interface

    def trace(sample):
        feeds = {name: Value(shape, dtype) for name, (dtype, shape) in sample.types.items()}
        examples = {feeds[name]: data for name, data in with_zeros(sample).data.items()}
        with tracing(Trace(examples=examples)):
            return list(feeds.values()), file.trace(feeds)

    inputs, outputs = with_any_shapes(
        interface, {**interface.stored_shapes, **model._shapes}, trace
    )
    return _graph_peak(inputs, outputs, counts_ends=True)


def _graph_peak(inputs, outputs, *, counts_ends):
    """A sub-graph's inputs and outputs are tensors of the graph around it, and count there."""
    steps, last, bodies = {}, {}, []
    born = dict.fromkeys(inputs if counts_ends else (), 0)
    for node in ancestors(outputs):
        step = steps.setdefault(node.origin, len(steps))
        if isinstance(node.op, P.Loop):
            body = node.op.body
            bodies.append((step, _graph_peak(body.inputs, body.outputs, counts_ends=False)))
        born.update((y, step) for y in node.outputs if not y.is_constant)
        fed = [x for x in node.inputs if x in born]
        last.update((x, step) for x in fed if x in inputs or born[x] < step)
    last.update((y, len(steps) - 1) for y in outputs if y in born and counts_ends)
    spans = [(born[x], end, E.hint(x.nbytes)) for x, end in last.items()]
    return max(peak_of([*spans, (step, step, nbytes)]) for step, nbytes in [(0, 0), *bodies])
