"""Variables and run-time checks, and how the body of a loop or branch is traced around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgefuse.dtypes import I32, Array, dtype_of
from edgefuse.errors import InputError
from edgefuse.expr import Dim, Size, exprs, is_empty
from edgefuse.graph import (
    Graph,
    NotInLoopError,
    Value,
    Variable,
    add_node,
    ancestors,
    constant,
    current_trace,
    detach,
)
from edgefuse.graph import primitives as P
from edgefuse.graph.duplicates import original
from edgefuse.operators.elementwise import cast, maximum
from edgefuse.operators.reduction import reduce
from edgefuse.reference import fold

Results = tuple[Sequence[Value], Sequence[Value]]
"""Of a loop or of one step: the carried values, and the stacked ones."""


def variable(name: str, initial: Array) -> Variable:
    """The tensor called `name` that is kept between runs. The first call makes it."""
    trace = current_trace()
    if name not in trace.variables:
        if trace.loop_depth:
            raise NotInLoopError
        entry = Value(initial.shape, dtype_of(initial.dtype), name)
        trace.variables[name] = Variable(name, initial, entry, entry)
        if trace.examples is not None:
            trace.examples[entry] = trace.state.get(name, initial)
    return trace.variables[name]


def check(failed: Value, message: str) -> None:
    """Makes the run raise InputError if any element of `failed` is true."""
    trace = current_trace()
    if is_empty(failed.shape) or (failed.is_constant and not fold(failed).any()):
        return
    if failed.is_constant and not trace.loop_depth:
        raise InputError(message)
    if not trace.loop_depth:  # Each layer of a decoder makes the same checks.
        if original(failed) in trace.checked:
            return
        trace.checked.add(original(failed))
    trace.messages.append(f'node "{trace.origin[0]}": {message}' if trace.origin else message)
    raise_status(failed, len(trace.messages))


def raise_status(failed: Value, number: int) -> None:
    """Makes the run's status at least `number` if any element of `failed` is true."""
    trace = current_trace()
    worst = reduce("max", cast(failed, I32), keepdims=False)
    code = (worst if isinstance(failed.size, int) else maximum(worst, 0)) * number
    trace.status = code if trace.status is None else maximum(trace.status, code)


def hidden_state() -> list[Value]:
    """What a body can change without returning it: the status, then each variable."""
    trace = current_trace()
    status = constant(0, I32) if trace.status is None else trace.status
    return [status, *(kept.value for kept in trace.variables.values())]


def set_hidden_state(values: Sequence[Value]) -> None:
    trace = current_trace()
    trace.status = None if values[0].is_constant and not fold(values[0]) else values[0]
    for kept, value in zip(trace.variables.values(), values[1:], strict=False):
        kept.value = value


def trace_apart(body: Callable[[], Results], hidden: Sequence[Value]) -> Results:
    """Traces code that may not run. The hidden state that it leaves follows its first results."""
    trace, outside = current_trace(), hidden_state()
    set_hidden_state(hidden)
    trace.loop_depth += 1
    try:
        carried, rows = body()
        if not all(isinstance(x, Value) for x in (*carried, *rows)):
            raise NotInLoopError  # A format's sequences and handles exist only in the trace.
        return [*carried, *hidden_state()], rows
    finally:
        trace.loop_depth -= 1
        set_hidden_state(outside)


def are_alike(a: Sequence[Value], b: Sequence[Value]) -> bool:
    """Whether the tensors pair up in type and shape, or can at sizes that are not empty."""

    def agree(m: Dim, n: Dim) -> bool:
        symbols = m.symbols if isinstance(m, Size) else n.symbols if isinstance(n, Size) else None
        left, right = exprs((m, n))
        return m == n if symbols is None else symbols.assume(left.eq(right), least=1)

    return [(x.dtype, x.ndim) for x in a] == [(y.dtype, y.ndim) for y in b] and all(
        all(map(agree, x.shape, y.shape)) for x, y in zip(a, b, strict=True)
    )


class Outside:
    """The tensors that exist before a body starts, constants apart."""

    def __init__(self) -> None:
        self._start = add_node(P.Primitive(), [], []).serial
        self.replaced: dict[Value, Value] = {}
        """For a body that is cut into parts: what stands for the tensors of the earlier parts."""

    def __contains__(self, x: object) -> bool:
        assert isinstance(x, Value)
        is_older = x.node is None or x.node.serial < self._start
        return x in self.replaced or (is_older and not x.is_constant)


def add_loop(
    own: Sequence[Value],
    results: Results,
    given: Sequence[Value],
    outside: Outside,
    count: Dim | None,
    conditional: bool,
) -> Sequence[Value]:
    """The outputs of a `Loop` whose body was traced on the inputs `own`, which start as `given`."""
    following, rows = results
    outputs = (*following, *rows)
    read = [*outputs, *(x for node in ancestors(outputs, stop=outside) for x in node.inputs)]
    inside = set(own)
    captured = [x for x in dict.fromkeys(read) if x in outside and x not in inside]
    op = P.Loop(detach(Graph((*own, *captured), outputs)), len(following), count, conditional)
    specs = [(x.shape, x.dtype) for x in given[: len(following)]]
    specs += [((0 if count is None else count, *row.shape), row.dtype) for row in rows]
    return add_node(op, [*given, *(outside.replaced.get(x, x) for x in captured)], specs).outputs
