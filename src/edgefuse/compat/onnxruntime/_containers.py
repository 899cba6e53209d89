"""Sequences and optionals as inputs and outputs, for a compiler whose models have only tensors.

The graph gets a few nodes at each end. A sequence `s` of two tensors becomes the inputs `s[0]` and
`s[1]`, so each number of tensors is a model of its own. An output sequence becomes two tensors: all
its elements, and the rank and extents of each of its tensors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgefuse.compat.onnxruntime._file import NodeArg, innermost
from edgefuse.dtypes import Array
from edgefuse.importers.onnx.messages import pb

Lengths = Mapping[str, int | None]
"""For each input that is a sequence, its length. None for an optional that is left out."""


def flattened(model: pb.ModelProto, lengths: Lengths) -> pb.ModelProto:
    graph = model.graph
    inputs, outputs = list(graph.input), list(graph.output)
    del graph.input[:], graph.output[:]
    for info in inputs:
        name, length = info.name, lengths.get(info.name)
        if name not in lengths:
            graph.input.append(info)
        elif length is None:
            graph.node.append(helper.make_node("Optional", [], [name]))
        else:
            parts = [f"{name}[{n}]" for n in range(length)]
            element = innermost(info.type)[1]
            graph.input.extend(helper.make_value_info(part, element) for part in parts)
            maker = "SequenceConstruct" if parts else "SequenceEmpty"
            graph.node.append(helper.make_node(maker, parts, [name]))
    for info in outputs:
        containers, element = innermost(info.type)
        if "seq" in containers:
            _join(graph, info.name, "elements", element.tensor_type.elem_type)
            _join(graph, info.name, "shapes", TensorProto.INT64)
        else:
            graph.output.append(info)
    return model


def _join(graph: pb.GraphProto, sequence: str, what: str, code: int) -> None:
    """Adds an output that holds the elements, or the shapes, of a sequence's tensors."""
    result, node = f"{sequence}[{what}]", helper.make_node
    x, y, first, second, each, none, padded = (f"{result}/{n}" for n in range(7))
    if what == "shapes":
        steps = [node("Shape", [x], [first]), node("Shape", [first], [second])]
        steps.append(node("Concat", [second, first], [y], axis=0))
    else:
        steps = [node("Constant", [], [first], value=numpy_helper.from_array(np.array([-1])))]
        steps.append(node("Reshape", [x, first], [y]))
    taken, given = ([helper.make_empty_tensor_value_info(name)] for name in (x, y))
    nodes = [
        node("SequenceMap", [sequence], [each], body=helper.make_graph(steps, what, taken, given)),
        # An empty sequence could not be joined.
        node("Constant", [], [none], value=helper.make_tensor(none, code, [0], [])),
        node("SequenceInsert", [each, none], [padded]),
        node("ConcatFromSequence", [padded], [result], axis=0),
    ]
    graph.node.extend(nodes)
    graph.output.append(helper.make_tensor_value_info(result, code, [None]))


def spread(
    inputs: Mapping[str, NodeArg], feeds: Mapping[str, Any]
) -> tuple[Lengths, dict[str, Any]]:
    """Which model the feeds need, and its own feeds."""
    lengths: dict[str, int | None] = {
        name: None
        for name in inputs
        if feeds.get(name) is None and "optional(" in inputs[name].type
    }
    tensors = {}
    for name, feed in feeds.items():
        if isinstance(feed, list) and name in inputs and "seq(" in inputs[name].type:
            lengths[name] = len(feed)
            tensors.update({f"{name}[{n}]": x for n, x in enumerate(feed)})
        elif name not in lengths:
            tensors[name] = feed
    return dict(sorted(lengths.items())), tensors


def gathered(results: Mapping[str, Array], name: str) -> list[Array]:
    """The tensors of an output sequence."""
    elements, numbers = results[f"{name}[elements]"], iter(results[f"{name}[shapes]"].tolist())
    tensors, start = [], 0
    for rank in numbers:
        shape = tuple(islice(numbers, rank))
        tensors.append(elements[start : start + math.prod(shape)].reshape(shape))
        start += tensors[-1].size
    return tensors
