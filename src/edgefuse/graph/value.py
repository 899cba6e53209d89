"""Tensors and the nodes that make them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import BOOL, F32, I64, INDEX, Array, DType, dtype_of
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr, Shape, Size
from edgefuse.graph import primitives as P
from edgefuse.graph.trace import current_trace

Like: TypeAlias = "Value | Array | np.generic | Size | int | float"
"""A tensor, or what becomes one. A bare number takes the type of the tensors beside it."""

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    op: P.Primitive
    inputs: tuple[Value, ...]
    origin: tuple[str, ...]
    """The names of the model's own nodes that this came from."""
    outputs: tuple[Value, ...] = ()
    serial: int = field(default_factory=lambda: next(_serials))
    """Rises with creation, so it orders nodes after their inputs."""

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}{list(self.inputs)} -> {list(self.outputs)}"

    @property
    def output(self) -> Value:
        return self.outputs[0]


class Value:
    """A tensor in a graph. One with no `node` is an input."""

    __slots__ = ("dtype", "folded", "is_constant", "is_half", "name", "node", "shape")
    __array_ufunc__ = None

    def __init__(self, shape: Sequence[Dim], dtype: DType, name: str = "") -> None:
        self.shape: Shape = tuple([n if isinstance(n, Size) else int(n) for n in shape])
        self.dtype = dtype
        self.name = name
        self.node: Node | None = None
        self.is_constant = False
        """Whether the data can be computed now. It is, lazily, by `reference.fold`."""
        self.folded: Array | None = None
        self.is_half = False
        """Whether this float32 tensor is float16 in the file, and so may be stored as that."""
        if len(self.shape) > limits.MAX_RANK:
            raise ModelError(f"a tensor has {len(self.shape)} axes; the limit is {limits.MAX_RANK}")
        nbytes = dtype.itemsize
        for size in self.shape:
            if isinstance(size, Size) and size.symbols.is_sealed:
                continue
            if not E.at_most(0, size):
                raise ModelError(f"a tensor would have the negative shape {self.shape}")
            if not (isinstance(size, Size) and size.symbols.is_guess(size.expr)):
                nbytes *= E.hint(size) or 1
        if nbytes > limits.MAX_TENSOR_BYTES:
            raise ModelError(
                f"a {dtype} tensor of shape {self.shape} is over the limit of "
                f"{limits.MAX_TENSOR_BYTES >> 30} GiB"
            )

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return E.volume(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def op(self) -> P.Primitive | None:
        return self.node.op if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the graph is being built")

    def __add__(self, other: Like) -> Value:
        return apply(lambda a, b: a + b, self, other)

    def __radd__(self, other: Like) -> Value:
        return apply(lambda a, b: a + b, other, self)

    def __sub__(self, other: Like) -> Value:
        return apply(lambda a, b: a - b, self, other)

    def __rsub__(self, other: Like) -> Value:
        return apply(lambda a, b: a - b, other, self)

    def __mul__(self, other: Like) -> Value:
        return apply(lambda a, b: a * b, self, other)

    def __rmul__(self, other: Like) -> Value:
        return apply(lambda a, b: a * b, other, self)

    def __truediv__(self, other: Like) -> Value:
        return apply(lambda a, b: a / b, self, other)

    def __rtruediv__(self, other: Like) -> Value:
        return apply(lambda a, b: a / b, other, self)

    def __floordiv__(self, other: Like) -> Value:
        return apply(lambda a, b: a // b, self, other)

    def __mod__(self, other: Like) -> Value:
        return apply(lambda a, b: a % b, self, other)

    def __neg__(self) -> Value:
        return apply(lambda a: -a, self)

    def __abs__(self) -> Value:
        return apply(abs, self)

    def __invert__(self) -> Value:
        return apply(lambda a: ~a, self)

    def __and__(self, other: Like) -> Value:
        return apply(lambda a, b: a & b, self, other)

    def __or__(self, other: Like) -> Value:
        return apply(lambda a, b: a | b, self, other)

    def __xor__(self, other: Like) -> Value:
        return apply(lambda a, b: a ^ b, self, other)

    def __lshift__(self, other: Like) -> Value:
        return apply(lambda a, b: a << b, self, other)

    def __rshift__(self, other: Like) -> Value:
        return apply(lambda a, b: a >> b, self, other)

    def __lt__(self, other: Like) -> Value:
        return apply(lambda a, b: a < b, self, other)

    def __le__(self, other: Like) -> Value:
        return apply(lambda a, b: a <= b, self, other)

    def __gt__(self, other: Like) -> Value:
        return apply(lambda a, b: a > b, self, other)

    def __ge__(self, other: Like) -> Value:
        return apply(lambda a, b: a >= b, self, other)


def _is_symbolic(op: P.Primitive) -> bool:
    if isinstance(op, P.Map | P.Gather | P.Scatter):
        parts = (op.expr,) if isinstance(op, P.Map) else op.index
        return any(not x.attr[0].startswith(("in", "axis")) for x in E.variables(*parts))
    if isinstance(op, P.Contract | P.Pool):
        return any(isinstance(size, Size) for size in op.window.before)
    sizes = op.starts if isinstance(op, P.Slice) else op.before if isinstance(op, P.Pad) else ()
    return any(isinstance(size, Size) for size in sizes)


def add_node(
    op: P.Primitive,
    inputs: Sequence[Value],
    outputs: Sequence[tuple[Sequence[Dim], DType]],
    origin: tuple[str, ...] | None = None,
) -> Node:
    trace = current_trace()
    trace.nodes += 1
    if trace.nodes > limits.MAX_PRIMITIVES:
        raise ModelError(f"the model expands to over {limits.MAX_PRIMITIVES:,} primitives")
    node = Node(op, tuple(inputs), trace.origin if origin is None else origin)
    node.outputs = tuple([Value(shape, dtype) for shape, dtype in outputs])
    constant = (
        all(x.is_constant for x in inputs)
        and not isinstance(op, P.Loop | P.Host)
        and not any(isinstance(size, Size) for y in node.outputs for size in y.shape)
        and not _is_symbolic(op)
    )
    for y in node.outputs:
        y.node, y.is_constant = node, constant
    return node


def emit(op: P.Primitive, inputs: Sequence[Value], shape: Sequence[Dim], dtype: DType) -> Value:
    """The one output of a new node."""
    return add_node(op, inputs, [(shape, dtype)]).output


def constant(data: Any, dtype: DType | None = None) -> Value:
    """A tensor with this data, which is not copied and must not change."""
    array = np.asarray(data, None if dtype is None else dtype.numpy)
    value = emit(P.Constant(array), (), array.shape, dtype_of(array.dtype))
    value.folded = array
    return value


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            joined = _broadcast(result[axis], size)
            if joined is None:
                raise ModelError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
            result[axis] = joined
    return tuple(result)


def _broadcast(a: Dim, b: Dim) -> Dim | None:
    if E.same(a, 1) or E.same(b, 1):
        return b if E.same(a, 1) else a
    for size in (a, b):
        if isinstance(size, Size):
            joined = size.symbols.broadcast(*E.exprs((a, b)))
            return None if joined is None else size.symbols.size(joined)
    return a if a == b else None


def stretch(x: Value, shape: Shape) -> Value:
    """`x`, repeated along the axes that broadcast to `shape` at some sizes and not at others."""
    pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    target = tuple(
        wanted if isinstance(size, Size) and size.expr in size.symbols.stretched else size
        for size, wanted in pairs
    )
    if E.same_shape(x.shape, target):
        return x
    axes = zip(P.axes_of(target), x.shape, strict=True)
    return emit(P.Gather(tuple(E.minimum(n, size - 1) for n, size in axes)), [x], target, x.dtype)


def _number_type(operands: Sequence[Like], typed: Sequence[Value]) -> DType:
    for value in typed:
        if value.dtype is not BOOL:
            return value.dtype
    numbers = [x for x in operands if isinstance(x, Size | int | float)]
    if all(isinstance(x, bool) for x in numbers):
        return BOOL
    return F32 if any(isinstance(x, float) for x in numbers) else I64


def as_value(x: Like, dtype: DType | None = None) -> Value:
    """`x` as a tensor. `dtype` is for a bare number, and is int64 or float32 by default."""
    if isinstance(x, Value):
        return x
    if isinstance(x, np.ndarray | np.generic):
        return constant(x)
    dtype = dtype or _number_type([x], [])
    return emit(P.Map(E.as_expr(x, dtype)), (), (), dtype)


def _literal(x: Value) -> Expr | None:
    """The one number that fills `x`, if that is plain to see."""
    if x.folded is not None and x.folded.size == 1:
        return E.const(x.folded.item(), x.dtype)
    if isinstance(x.op, P.Reshape):
        return _literal(x.inputs[0]) if not isinstance(x.inputs[0].op, P.Reshape) else None
    return x.op.expr if isinstance(x.op, P.Map) and x.op.expr.is_const else None


def apply(function: Callable[..., Expr], *operands: Like, widen: bool = True) -> Value:
    """`function` of each element of the broadcast operands, as one `Map`.

    With `widen`, operands of a narrow type arrive as its wide type, and a result of that wide
    type is rounded back.
    """
    tensors = [x if isinstance(x, Size | int | float) and not isinstance(x, np.generic)
               else as_value(x) for x in operands]  # fmt: skip
    typed = [x for x in tensors if isinstance(x, Value)]
    shape = broadcast_shapes(*[x.shape for x in typed])
    number_type = _number_type(tensors, typed)
    inputs: list[Value] = []
    args: list[E.Operand] = []
    for x in tensors:
        if not isinstance(x, Value):
            args.append(x)
            continue
        arg = _literal(x)
        if arg is None:
            if not any(x is known for known in inputs):
                inputs.append(x)
            arg = P.operand([x is known for known in inputs].index(True), x.dtype)
        args.append(arg.cast(x.dtype.wide) if widen else arg)
    try:
        result = function(*[E.as_expr(x, number_type.wide if widen else number_type) for x in args])
    except E.OperandError as error:
        raise ModelError(str(error)) from error
    if result.dtype is INDEX:
        result = result.cast(I64)
    if widen and result.dtype is number_type.wide:
        result = result.cast(number_type)
    inputs = [stretch(x, shape) for x in inputs]
    is_copy = len(inputs) == 1 and result is P.operand(0, inputs[0].dtype)
    if is_copy and E.same_shape(inputs[0].shape, shape):
        return inputs[0]
    return emit(P.Map(result), inputs, shape, result.dtype)
