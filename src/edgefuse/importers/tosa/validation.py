"""The rules that need no shapes from the caller: names, types, order and calls between blocks."""

from __future__ import annotations

import heapq
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from edgefuse import limits
from edgefuse.errors import ModelError
from edgefuse.graph import model_node
from edgefuse.importers.tosa.records import DTYPES, Block, Operation, Tensor
from edgefuse.importers.tosa.registry import OPERATORS, Form
from edgefuse.importers.tosa.rules import require

_FORMS_LISTED = 8


def reachable(blocks: Mapping[str, Block], main: Block) -> dict[str, Block]:
    """`main`, and the blocks that it can run. Recursion is refused."""
    found = {"main": main}
    costs: dict[Block, tuple[int, int]] = {}

    def cost(block: Block, depth: int) -> tuple[int, int]:
        """The operators in a block once its calls are inlined, and how deep those nest."""
        if block not in costs and depth <= limits.MAX_NESTING:
            inner = []
            for name in (name for operation in block.operations for name in operation.callees):
                require(name in blocks, f'there is no block called "{name}"')
                inner.append(cost(found.setdefault(name, blocks[name]), depth + 1))
            height = max((1 + height for _, height in inner), default=0)
            costs[block] = len(block.operations) + sum(size for size, _ in inner), height
        require(
            block in costs and depth + costs[block][1] <= limits.MAX_NESTING,
            f"blocks call themselves, or nest over {limits.MAX_NESTING} deep, which is the limit",
        )
        return costs[block]

    require(
        cost(main, 0)[0] <= limits.MAX_NODES,
        f"the blocks expand to over {limits.MAX_NODES:,} operators, which is the limit",
    )
    return found


def in_order(block: Block) -> Block:
    """`block` with each operation after those that it reads, and otherwise in the file's order."""
    used = [name for op in block.operations for name in (*op.inputs, *op.outputs)]
    for name in (*block.inputs, *block.outputs, *used):
        require(name in block.tensors, f'block "{block.name}" does not declare "{name}"')
    variables = {name for name, tensor in block.tensors.items() if tensor.variable is not None}
    written = set(variables)
    results = (name for op in block.operations for name in op.outputs if name not in variables)
    for name in (*block.inputs, *results):
        require(name not in written, f'"{name}" gets a value twice')
        written.add(name)
    for name in (*block.outputs, *used):
        require(name in written, f'nothing gives "{name}" a value')

    given = {*variables, *block.inputs}
    awaited = [set(operation.inputs) - given for operation in block.operations]
    readers: dict[str, list[int]] = {}
    for position, names in enumerate(awaited):
        for name in names:
            readers.setdefault(name, []).append(position)
    ready = [position for position, names in enumerate(awaited) if not names]
    ordered = []
    while ready:
        ordered.append(block.operations[heapq.heappop(ready)])
        for name in ordered[-1].outputs:
            for position in readers.get(name, ()):
                awaited[position].remove(name)
                if not awaited[position]:
                    heapq.heappush(ready, position)
    require(len(ordered) == len(awaited), f'the operators of block "{block.name}" form a cycle')
    return replace(block, operations=tuple(ordered))


def check_types(block: Block, blocks: Mapping[str, Block], supplied: Container[str]) -> None:
    """Holds each operation to the specification, apart from those that the caller `supplied`."""
    for tensor in block.tensors.values():
        if tensor.type not in DTYPES:
            raise ModelError(f'"{tensor.name}" has the type {tensor.type}, which TOSA 1.0 lacks')
    for operation in block.operations:
        if operation.kind not in supplied:
            with model_node(operation.name, operation.kind):
                _check_operation(operation, block, blocks)


def _show(form: Form) -> str:
    return f"({', '.join(form[0])}) -> {', '.join(form[1]) or '()'}"


def _check_operation(operation: Operation, block: Block, blocks: Mapping[str, Block]) -> None:
    inputs, outputs = block.declared(operation.inputs), block.declared(operation.outputs)
    known = OPERATORS[operation.operator]
    form = tuple(x.type for x in inputs), tuple(y.type for y in outputs)
    if not known.accepts(*form):
        close = [allowed for allowed in known.forms if allowed[0][:1] == form[0][:1]]
        listed = "; ".join(map(_show, (close or known.forms)[:_FORMS_LISTED]))
        raise ModelError(f"TOSA 1.0 does not allow {_show(form)}. Its forms include {listed}")
    if operation.operator == "COND_IF":
        require(inputs, "there must be a condition")
        for name in operation.callees:
            _check_call(blocks[name], inputs[1:], outputs)
    elif operation.operator == "WHILE_LOOP":
        test, body = (blocks[name] for name in operation.callees)
        _check_alike("the loop's outputs", outputs, inputs)
        _check_call(test, inputs, [Tensor("", "BOOL", None)])
        _check_call(body, inputs, outputs)


def _check_call(callee: Block, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    _check_alike(f'the inputs of "{callee.name}"', callee.declared(callee.inputs), inputs)
    _check_alike(f'the outputs of "{callee.name}"', callee.declared(callee.outputs), outputs)


def _check_alike(what: str, found: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    if len(found) != len(wanted) or not all(
        a.type == b.type and a.admits(b.shape) for a, b in zip(found, wanted, strict=True)
    ):
        shown = [", ".join(map(str, tensors)) for tensors in (wanted, found)]
        raise ModelError(f"{what} must be ({shown[0]}), not ({shown[1]})")
