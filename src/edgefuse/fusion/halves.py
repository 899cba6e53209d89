"""Which float32 tensors are stored as float16."""

from __future__ import annotations

from edgefuse.dtypes import F32
from edgefuse.fusion.group import Fused
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE
from edgefuse.options import Options


def stored_as_half(fused: Fused, options: Options) -> set[Value]:
    """The intermediate tensors that the file has in float16 or, with `precision="fp16"`, all of
    them. Those that may be beyond half's range stay float32."""
    allowed = fused.in_memory if options.precision == "fp16" else _halves_in_file(fused)
    if not allowed:
        return set()
    kept = (*fused.beyond_half, *_suppressed(fused), *fused.inputs, *fused.outputs)
    full = {fused.root(x) for x in kept}
    return {x for x in allowed if x.dtype is F32 and x not in fused.sub_tensors and x not in full}


def _suppressed(fused: Fused) -> set[Value]:
    """Boxes and scores on their way to non-maximum suppression. A half would move a box at pixel
    3,000 by a whole pixel, and exporters add far larger offsets to keep classes apart."""
    found: set[Value] = set()
    for node in reversed(fused.nodes):
        feeds = isinstance(node.op, INLINABLE) and node.output in found
        if feeds or isinstance(node.op, P.Suppress):
            found.update(node.inputs)
    return found


def _halves_in_file(fused: Fused) -> set[Value]:
    """A pass may have put a new tensor behind one, as when it joins several products."""
    found: set[Value] = set()
    for node in reversed(fused.nodes):
        if node.output.is_half or node.output in found:
            found.update([node.output, *(node.inputs if isinstance(node.op, P.View) else ())])
    return found & fused.in_memory
