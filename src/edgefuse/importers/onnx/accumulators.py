"""Finds the carried values that a `Loop`'s body only adds to, as `rows = Concat(rows, row)` does.

Such a value changes shape from step to step, but no step looks at it.
"""

from __future__ import annotations

from collections import Counter

from edgefuse.importers.onnx.records import Graph, Node
from edgefuse.operators import Growth


def _extensions(body: Graph) -> dict[int, tuple[Node, int]]:
    """By position among the carried values: the one node that reads the value, if its result goes
    to the next step and nowhere else, and which of that node's inputs the value is."""
    uses = Counter([*body.outputs, *(name for node in body.needed for name in node.reads)])

    def origin(name: str) -> str | None:
        while uses[name] == 1:
            node = body.producers.get(name)
            if node is None or node.operator != "Identity" or not node.inputs:
                return name
            name = node.inputs[0]
        return None

    found = {}
    for position, (given, returned) in enumerate(
        zip(body.inputs[2:], body.outputs[1:], strict=False)
    ):
        node = body.producers.get(origin(returned) or "")
        sources = [origin(name) for name in node.inputs] if node else []
        if node and given in sources:
            found[position] = node, sources.index(given)
    return found


def growing_tensors(body: Graph) -> dict[int, Growth]:
    return {
        position: Growth(node.attributes["axis"], at_front=place > 0)
        for position, (node, place) in _extensions(body).items()
        if node.operator == "Concat"
        and isinstance(node.attributes.get("axis"), int)
        and place in (0, len(node.inputs) - 1)
    }


def growing_sequences(body: Graph) -> list[int]:
    """The positions of the sequences that each step appends one tensor to."""
    return [
        position
        for position, (node, place) in _extensions(body).items()
        if node.operator == "SequenceInsert" and not place and not any(node.inputs[2:])
    ]
