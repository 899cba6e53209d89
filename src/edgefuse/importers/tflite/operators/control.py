"""Operators that call sub-graphs, and the resource variables that outlive a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Like, Value, Variable
from edgefuse.importers.expectations import paired
from edgefuse.importers.tflite import loop_idioms
from edgefuse.importers.tflite.parsing import Subgraph
from edgefuse.importers.tflite.registry import Options, operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node
from edgefuse.reference import fold

_LOOP_GRAPHS = "cond_subgraph_index body_subgraph_index"
_LOOP_FIELDS = "cond_subgraph_index:i32 body_subgraph_index:i32"
_HANDLE = Options("VarHandleOptions", 111, "container:str shared_name:str")


@operator(
    "STABLEHLO_WHILE",
    stablehlo_options("While", 15, _LOOP_FIELDS),
    subgraphs=_LOOP_GRAPHS,
)
@operator("WHILE", Options("WhileOptions", 93, _LOOP_FIELDS), subgraphs=_LOOP_GRAPHS)
def while_(node: Node, *first: Any) -> list[Any]:
    test, step = node.options.cond_subgraph_index, node.options.body_subgraph_index
    graph = node.tracer.subgraph(step)
    # Converters pass weights, limits and resources around the loop untouched. Left out of it,
    # they stay constants.
    changing = [
        n
        for n, (value, given, returned) in enumerate(
            paired(
                "its inputs, and its body's inputs and outputs", first, graph.inputs, graph.outputs
            )
        )
        if isinstance(value, Value) and given is not returned
    ]
    counters = [n for n in loop_idioms.counters(graph) if n in changing and first[n].shape == ()]
    count = _trip_count(node, first, changing, counters)
    moving = [n for n in changing if count is None or n not in counters]

    def arguments(steps: Like, carried: Sequence[Value]) -> list[Any]:
        values = dict(zip(moving, carried[count is None :], strict=True))
        values.update({n: first[n] + steps for n in changing if n not in values})
        return [values.get(n, value) for n, value in enumerate(first)]

    def to_carry(values: Sequence[Any]) -> list[Value]:
        tests = node.tracer.call(test, values) if count is None else []
        return [*(ops.reshape(goes_on, ()) for goes_on in tests), *(values[n] for n in moving)]

    def body(steps: Value, carried: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        return to_carry(node.tracer.call(step, arguments(steps, carried))), []

    growing = {
        moving.index(n) + (count is None): growth
        for n, growth in loop_idioms.growing_tensors(graph, node.tracer.subgraph(test)).items()
        if n in moving
    }
    last, _ = ops.loop(
        body, to_carry(first), count=count, conditional=count is None, growing=growing
    )
    return arguments(count or 0, last)


def _trip_count(
    node: Node, first: Sequence[Any], changing: Sequence[int], counters: Sequence[int]
) -> Dim | None:
    """How many steps a loop takes, if shapes alone decide it. A device then needs no condition."""
    condition = node.tracer.subgraph(node.options.cond_subgraph_index)
    scope = dict(paired("its condition's inputs and its own", condition.inputs, first))
    counts = []
    for position, tensor in loop_idioms.upper_bounds(condition):
        moves = tensor.is_variable or any(tensor is condition.inputs[n] for n in changing)
        if moves or position not in counters:
            return None
        distance = node.tracer.read(condition, tensor, scope) - first[position]
        if not ops.is_known(distance):
            return None
        counts += ops.sizes_of(distance)
    return E.larger(reduce(E.smaller, counts), 0) if counts else None


@operator(
    "IF",
    Options("IfOptions", 92, "then_subgraph_index:i32 else_subgraph_index:i32"),
    types="bool",
    subgraphs="then_subgraph_index else_subgraph_index",
)
def if_(node: Node, condition: Value, *arguments: Any) -> list[Value]:
    graphs = node.options.then_subgraph_index, node.options.else_subgraph_index
    return list(ops.cond(condition, *(partial(node.tracer.call, n, arguments) for n in graphs)))


@operator(
    "STABLEHLO_CASE",
    stablehlo_options("Case", 23, "branch_subgraph_indices:[i32]"),
    types="int32",
    subgraphs="branch_subgraph_indices",
)
def case(node: Node, index: Value, *arguments: Any) -> list[Value]:
    graphs = node.options.branch_subgraph_indices.tolist()
    chosen = ops.where(index < 0, len(graphs) - 1, ops.cast(index, I32))

    def among(low: int, high: int) -> Sequence[Value]:
        if high - low <= 1:
            return node.tracer.call(graphs[low], arguments)
        middle = (low + high) // 2
        return ops.cond(chosen < middle, partial(among, low, middle), partial(among, middle, high))

    return list(among(0, len(graphs)))


@operator(
    "STABLEHLO_COMPOSITE",
    Options(
        "StableHLOCompositeOptions", 21, "name:str decomposition_subgraph_index:i32", second=True
    ),
    subgraphs="decomposition_subgraph_index",
    note="runs its decomposition",
)
def composite(node: Node, *arguments: Any) -> list[Any]:
    return node.tracer.call(node.options.decomposition_subgraph_index, arguments)


@dataclass
class _Resources:
    """The resource variables of one trace. A handle is its variable's name."""

    constants: dict[str, Value] = field(default_factory=dict)
    """What `CALL_ONCE` assigned. Those that nothing assigns again stay here, as weights."""
    variables: dict[str, Variable] = field(default_factory=dict)
    initializers: set[int] = field(default_factory=set)
    initializing: bool = False

    @staticmethod
    def of(node: Node) -> _Resources:
        resources: _Resources = node.tracer.shared.setdefault("resources", _Resources())
        return resources


def _resource_name(options: Any) -> str:
    return f"resource {options.container}/{options.shared_name}"


def _assigned_in(graphs: Sequence[Subgraph]) -> set[str | None]:
    """The resources that `graphs` assign. None stands for a handle that comes from outside."""
    assigned: set[str | None] = set()
    for graph in graphs:
        names = {}
        for operation in graph.operations:
            if operation.operator == "VAR_HANDLE":
                names[operation.outputs[0]] = _resource_name(_HANDLE.of(operation.table))
            elif operation.operator == "ASSIGN_VARIABLE" and operation.inputs[0]:
                assigned.add(names.get(operation.inputs[0]))
    return assigned


@operator(
    "CALL_ONCE",
    Options("CallOnceOptions", 103, "init_subgraph_index:i32"),
    subgraphs="init_subgraph_index",
    note="runs while the model loads; what it assigns must be constant",
)
def call_once(node: Node) -> list[Value]:
    resources, index = _Resources.of(node), node.options.init_subgraph_index
    if index in resources.initializers:
        return []
    resources.initializers.add(index)
    resources.initializing = True
    try:
        node.tracer.call(index, [])
    finally:
        resources.initializing = False
    graphs = node.tracer.contents.subgraphs
    assigned = _assigned_in([*graphs[:index], *graphs[index + 1 :]])
    for name in [name for name in resources.constants if assigned & {name, None}]:
        resources.variables[name] = ops.variable(name, fold(resources.constants[name]))
        del resources.constants[name]
    return []


@operator("VAR_HANDLE", _HANDLE)
def var_handle(node: Node) -> str:
    return _resource_name(node.options)


@operator("READ_VARIABLE", types="resource")
def read_variable(node: Node, name: str) -> Value:
    resources = _Resources.of(node)
    if name in resources.constants:
        return resources.constants[name]
    if name not in resources.variables:
        raise ModelError(f'it reads "{name}" before anything has assigned it')
    return resources.variables[name].value


@operator("ASSIGN_VARIABLE", types="resource", note="a variable keeps its first shape")
def assign_variable(node: Node, name: str, value: Value) -> list[Value]:
    resources = _Resources.of(node)
    if resources.initializing:
        if not value.is_constant or name in resources.variables:
            raise ModelError(f'"{name}" must be initialized before its use, and with a constant')
        resources.constants[name] = value
        return []
    if name not in resources.variables:
        zeros = np.broadcast_to(np.zeros((), value.dtype.numpy), [int(n) for n in value.shape])
        resources.variables[name] = ops.variable(name, zeros)
    resources.variables[name].value = value
    return []
