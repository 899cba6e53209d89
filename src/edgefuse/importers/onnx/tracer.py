"""Finds what each node stands for, and builds the graph by running the nodes in order."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from edgefuse import limits
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant, model_node
from edgefuse.importers.onnx import schemas
from edgefuse.importers.onnx.excess_precision import ExcessPrecision
from edgefuse.importers.onnx.qdq import Patterns
from edgefuse.importers.onnx.records import Function, FunctionKey, Graph, Node, Opsets, Reference
from edgefuse.importers.onnx.registry import Body, Item, find_operator


@dataclass(frozen=True)
class Library:
    """The operators that one model brings: the caller's, and the file's own functions."""

    custom: Mapping[str, Callable[..., Any]]
    functions: Mapping[FunctionKey, Function]

    def missing(self, graph: Graph, opsets: Opsets) -> list[tuple[str, str]]:
        """The operator and name of each needed node that cannot be traced."""
        found: list[tuple[str, str]] = []
        sizes: dict[Graph, int] = {}

        def expanded_size(graph: Graph, opsets: Opsets, depth: int) -> int:
            _check_depth(depth)
            if graph not in sizes:
                total = len(graph.needed)
                for node in graph.needed:
                    total += sum(expanded_size(inner, opsets, depth + 1) for inner in node.graphs)
                    opset = opsets.get(node.domain, 1)
                    if node.operator in self.custom:
                        continue
                    if function := self.function_for(node, opset):
                        inner_opsets = {**opsets, **function.opsets}
                        total += expanded_size(function.body, inner_opsets, depth + 1)
                    elif schemas.is_outdated(node, opset):
                        found.append((f"{node.operator} of opset {opset}", node.name))
                    elif not (find_operator(node.operator, opset) or schemas.has_body(node, opset)):
                        found.append((node.operator, node.name))
                sizes[graph] = total
            return sizes[graph]

        _check_steps(expanded_size(graph, opsets, 0))
        return found

    def function_for(self, node: Node, opset: int) -> Function | None:
        """The file's function for `node`. It cannot redefine an operator of the standard."""
        if not node.domain and find_operator(node.operator, opset):
            return None
        return self.functions.get((node.operator, node.overload))


def _check_depth(depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise ModelError(
            f"sub-graphs and functions nest over {limits.MAX_NESTING} deep, which is the limit"
        )


def _check_steps(steps: int) -> None:
    if steps > limits.MAX_PRIMITIVES:
        raise ModelError(f"the model expands to over {limits.MAX_PRIMITIVES:,} nodes")


@dataclass(frozen=True)
class Scope:
    """Where a graph runs."""

    opsets: Opsets
    values: ChainMap[str, Item] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Those of the call, inside a function."""
    prefix: str | None = ""
    """Goes before names. None inside the standard's functions, which the file does not show."""
    depth: int = 0

    def read(self, name: str) -> Item:
        if name and name not in self.values:
            raise ModelError(f'tensor "{name}" is used but never defined')
        return self.values[name] if name else None


class Tracer:
    """One trace of one model."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._patterns = Patterns()
        self._precision = ExcessPrecision()
        self._steps = 0

    def run(self, graph: Graph, outer: Scope, feeds: Mapping[str, Item]) -> list[Item]:
        _check_depth(outer.depth)
        scope = replace(outer, values=outer.values.new_child(dict(feeds)), depth=outer.depth + 1)
        for name, data in graph.initializers.items():
            if name not in feeds:
                _define(scope, name, constant(data))
        for node in graph.needed:
            self._steps += 1
            _check_steps(self._steps)
            shown = scope.prefix is not None
            with (
                model_node(f"{scope.prefix}{node.name}", node.operator) if shown else nullcontext()
            ):
                results = self._results(node, scope)
                if any(node.outputs[len(results) :]):
                    raise ModelError(
                        f"it has {len(node.outputs)} outputs, and gives {len(results)}"
                    )
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    _define(scope, name, result)
        return [scope.read(name) for name in graph.outputs]

    def _results(self, node: Node, scope: Scope) -> Sequence[Item]:
        inputs = [scope.read(name) for name in node.inputs]
        attributes = self._attributes(node, scope)
        opset = scope.opsets.get(node.domain, 1)
        if node.operator in self._library.custom:
            return _custom_results(self._library.custom[node.operator](*inputs, **attributes))
        if function := self._library.function_for(node, opset):
            prefix = None if scope.prefix is None else f"{scope.prefix}{node.name}/"
            return self._call(function, inputs, attributes, replace(scope, prefix=prefix))
        if known := find_operator(node.operator, opset):
            trace = partial(known, attributes=attributes, opset=opset, outputs=len(node.outputs))
            results = self._patterns.apply(node.op_type, inputs, attributes, trace)
            # The nodes of a sub-graph have each come this way already.
            return results if node.graphs else self._precision.apply(node.op_type, inputs, results)
        if not schemas.has_body(node, opset):
            raise ModelError(f"it needs the operator {node.operator}, which edgefuse lacks")
        function = schemas.standard_function(node, opset, inputs, attributes)
        return self._call(function, inputs, attributes, replace(scope, prefix=None))

    def _attributes(self, node: Node, scope: Scope) -> dict[str, Any]:
        result = {}
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                result[name] = Body(partial(self._run_body, value, scope), value)
            elif not isinstance(value, Reference):
                result[name] = value
            elif value.name in scope.attributes:
                result[name] = scope.attributes[value.name]
        return result

    def _run_body(self, graph: Graph, scope: Scope, inputs: Sequence[Item]) -> list[Item]:
        names = [name for name in graph.inputs if name not in graph.initializers]
        names = list(graph.inputs) if len(inputs) == len(graph.inputs) else names
        if len(names) != len(inputs):
            raise ModelError(f"a sub-graph takes {len(names)} inputs, and is given {len(inputs)}")
        return self.run(graph, scope, dict(zip(names, inputs, strict=True)))

    def _call(
        self, function: Function, inputs: list[Item], attributes: dict[str, Any], caller: Scope
    ) -> list[Item]:
        names = function.body.inputs
        if any(x is not None for x in inputs[len(names) :]):
            raise ModelError(f"it has {len(inputs)} inputs, and takes {len(names)}")
        scope = replace(
            caller,
            opsets={**caller.opsets, **function.opsets},
            values=ChainMap(),
            attributes={**function.defaults, **attributes},
        )
        feeds = dict.fromkeys(names) | dict(zip(names, inputs, strict=False))
        return self.run(function.body, scope, feeds)


def _define(scope: Scope, name: str, item: Item) -> None:
    scope.values[name] = item
    if isinstance(item, Value) and not item.name and scope.prefix is not None:
        item.name = scope.prefix + name


def _custom_results(returned: object) -> Sequence[Item]:
    results: list[Any] = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not all(isinstance(result, Value) for result in results):
        raise ModelError("its function in custom_ops must return a tensor, or several")
    return results
