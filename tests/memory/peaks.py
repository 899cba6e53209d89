"""A plan's memory, worked out again from its tensors and from the model's own nodes."""

from collections import Counter

from edgefuse import expr as E
from edgefuse.compiler.samples import sample_for, with_zeros
from edgefuse.graph import Trace, Value, ancestors, tracing
from edgefuse.graph import primitives as P
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin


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


def unfused_peak(path, shapes):
    """With every node of the file run by itself, in the file's order, and nothing in place."""
    file = Origin(path).open()
    sample = with_zeros(sample_for(Interface.of(file), shapes))
    feeds = {name: Value(shape, dtype) for name, (dtype, shape) in sample.types.items()}
    with tracing(Trace(examples={feeds[name]: data for name, data in sample.data.items()})):
        return _graph_peak(list(feeds.values()), file.trace(feeds), counts_ends=True)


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
