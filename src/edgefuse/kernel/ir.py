"""Kernel IR: typed statements around scalar and vector expressions.

Beyond the operations of `expr`, a kernel's expressions may be the loads, registers and lane
operations built here. Printers only spell; `legalize` first rewrites what a target lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from edgefuse import expr as E
from edgefuse.dtypes import I16, I32, DType
from edgefuse.expr import Expr


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel addresses. Each access has its own type, and indexes in units of it.

    A `global` buffer is a parameter. On GPUs it starts on a multiple of 16 bytes.
    """

    name: str
    dtype: DType
    space: Literal["global", "local", "private"] = "global"
    writable: bool = False
    size: int = 0
    """Elements, for `local` and `private` buffers and for constants."""
    bounds: tuple[Any, Any] | None = None
    """The least and greatest element, for integer constants and for floats that fit a half."""
    alignment: int = 16
    """Bytes. Only CUDA's `local` buffers may ask for more."""


def load(
    buffer: Buffer, index: E.Operand, valid: Expr = E.TRUE, dtype: DType | None = None
) -> Expr:
    """`buffer[index]`, a vector if the index is one. Where not `valid`: zero, and no access."""
    dtype = dtype or buffer.dtype
    if valid is E.FALSE:
        return E.const(0, dtype)
    bounds = buffer.bounds if dtype is buffer.dtype and valid is E.TRUE else None
    return E.make("load", dtype, (E.as_expr(index), valid), buffer, bounds=bounds)


def loads(x: Expr) -> list[Expr]:
    return [part for part in E.postorder([x]) if part.op == "load"]


def is_contiguous(load: Expr) -> bool:
    """Whether the lanes of a load come from one stretch of memory."""
    line = E.lane_stride(load.args[0])
    return line is not None and line[1] in (0, 1)


def is_dense(x: Expr) -> bool:
    """Whether each vector that `x` loads is one stretch of memory."""
    return all(map(is_contiguous, loads(x)))


def splat(x: Expr, lanes: int) -> Expr:
    """`x` in every lane. Operations do this themselves to a scalar that meets a vector."""
    return (
        x if x.lanes == lanes else E.make("splat", x.dtype, (x,), lanes=lanes, bounds=(x.lo, x.hi))
    )


def shuffle(x: Expr, picks: Sequence[int], y: Expr | None = None) -> Expr:
    """Lanes `picks` of `x`, or of `x` followed by `y`. One pick gives a scalar."""
    if y is None and x.lanes == 1:
        return x
    if y is None and list(picks) == list(range(x.lanes)):
        return x
    parts = (x,) if y is None else (x, y)
    bounds = (min(p.lo for p in parts), max(p.hi for p in parts)) if x.dtype.is_integer else None
    return E.make("shuffle", x.dtype, parts, tuple(picks), lanes=len(picks), bounds=bounds)


def extend(x: Expr, used: int, lanes: int, fill: Expr) -> Expr:
    """The `used` lanes of `x`, followed by the scalar `fill` up to `lanes`."""
    size = max(used, 2)
    picks = [n if n < used else size for n in range(lanes)]
    return shuffle(splat(x, size), picks, splat(fill, size))


def joined(parts: Sequence[Expr]) -> Expr:
    """Vectors of one length, end to end."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    a, b = joined(parts[:half]), joined(parts[half:])
    padded = shuffle(b, [n % b.lanes for n in range(a.lanes)])
    return shuffle(a, range(a.lanes + b.lanes), padded)


def by_registers(function: Callable[..., Expr], lanes: int, *args: Expr) -> Expr:
    """Applies what takes exactly `lanes` lanes to longer vectors. Scalars are passed as they are.

    A last part that is short is filled with repeats, which stay in the result.
    """
    total = max(x.lanes for x in args)
    parts = [[n + k % (total - n) for k in range(lanes)] for n in range(0, total, lanes)]
    return joined([function(*(shuffle(x, picks) for x in args)) for picks in parts])


def fold_lanes(kind: str, x: Expr) -> Expr:
    """The `add`, `mul`, `min` or `max` of a vector's lanes, whose number is a power of two."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = E.binary(kind, shuffle(x, range(half)), shuffle(x, range(half, x.lanes)))
    return x


def dot(
    total: Expr, a: Expr, b: Expr, kind: Literal["s8s8", "u8s8", "u8u8", "s16s16", "s8s8x2"]
) -> Expr:
    """`total` plus the dot product of the bytes, or halves, packed in each int32 of `a` and `b`.

    `s8s8x2` takes four lanes as a 2x2 matrix, and multiplies two rows of eight bytes by two more.
    """
    return E.make("dot", I32, (total, a, b), kind)


def half_fma(a: Expr, b: Expr, total: Expr) -> Expr:
    """For GPUs: `a * b + total` in float16, on the two halves that are packed in each int32."""
    return E.make("half_fma", I32, (a, b, total))


def byte_pairs(a: Expr, b: Expr) -> Expr:
    """For x86: the int16 sum of each two products of the unsigned bytes in int32 vector `a` and the
    signed ones in `b`. It saturates."""
    return E.make("byte_pairs", I16, (a, b), lanes=2 * a.lanes)


def pinned(x: Expr) -> Expr:
    """For NEON: `x` in whole registers, and in order with the loads and the other pinned values.

    It costs no instruction. In a long stretch of code, LLVM would otherwise spill: it does all
    the multiplications before the additions that use them up.
    """
    return by_registers(lambda part: E.make("pinned", x.dtype, (part,)), 16 // x.dtype.itemsize, x)


def long_multiply(a: Expr, b: Expr) -> Expr:
    """For NEON: the int16 products of eight pairs of int8."""
    return E.make("long_multiply", I16, (a, b))


def pair_sums(x: Expr) -> Expr:
    """For NEON: the four int32 sums of neighbouring lanes of an int16 vector."""
    return E.make("pair_sums", I32, (E.bitcast(x, I32),))


def quick(op: Literal["fmax", "exp2"], *args: Expr) -> Expr:
    """One instruction of a GPU, on float32. `fmax` ignores a NaN, and `exp2` may give zero for a
    subnormal result."""
    return E.make(op, args[0].dtype, args)


def group_id(axis: int, count: Expr) -> Expr:
    """The work-group's place in the grid; on a CPU, the task's."""
    return E.coordinate(f"group{axis}", count)


def group_count(axis: int) -> Expr:
    """The extent of an OpenCL grid, as the kernel finds it when it runs."""
    return E.var(f"groups{axis}", bounds=(1, I32.highest))


def item_id(axis: int, count: int) -> Expr:
    """The work-item's place in its group."""
    return E.coordinate(f"item{axis}", E.const(count))


def thread_id(threads: int) -> Expr:
    """Which CPU thread runs the task, for finding its scratch."""
    return E.coordinate("thread", E.const(threads))


def changes(node: Expr) -> bool:
    """Whether this node alone can give another value when a later statement evaluates it."""
    return node.op == "register" or (node.op == "load" and node.attr.writable)


@dataclass(frozen=True)
class Let:
    """Evaluates `value` here, once, as the variable `name`."""

    name: Expr
    value: Expr


@dataclass(frozen=True)
class Declare:
    register: Expr
    value: Expr


@dataclass(frozen=True)
class Assign:
    register: Expr
    value: Expr


@dataclass(frozen=True)
class Store:
    """`buffer[index] = value`. A scalar value fills every lane of a vector index."""

    buffer: Buffer
    index: Expr
    value: Expr


@dataclass(frozen=True)
class For:
    """`for name in range(start, stop, step)`, with a positive step."""

    name: Expr
    start: Expr
    stop: Expr
    step: int
    body: Block
    unroll: int = 0
    """Iterations to unroll; 0 leaves it to the printer."""


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Instruction:
    """What only some targets have, by `name`: `barrier`, `prefetch`, `mma` and the like.

    It may assign the registers `results`, and touch any of `buffers`.
    """

    name: str
    results: tuple[Expr, ...] = ()
    args: tuple[Expr, ...] = ()
    buffers: tuple[Buffer, ...] = ()


Statement: TypeAlias = Let | Declare | Assign | Store | For | While | If | Instruction
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    """The body runs once for each work-item of each group of `grid`. On a CPU `block` is one item,
    and the grid's one axis counts tasks."""

    name: str
    comment: str
    """Shapes and tiles, for readers of the source. Never text from a model file."""
    parameters: tuple[Buffer, ...]
    symbols: tuple[Expr, ...]
    """Index variables, passed after the buffers."""
    arrays: tuple[Buffer, ...]
    """The `local` and `private` buffers."""
    grid: tuple[Expr, ...]
    block: tuple[int, ...]
    body: Block
    wide: bool = False
    """Whether index arithmetic needs 64 bits. On CPUs it always has them."""
    has_few_grids: bool = False
    """Whether the grid takes so few values that it need not be rounded up to keep it steady."""

    @property
    def groups(self) -> Expr:
        """The first axis of the grid, at the sizes where the kernel is not skipped."""
        count = self.grid[0]
        while count.op == "select" and any(arm is E.ZERO for arm in count.args[1:]):
            count = count.args[1] + count.args[2]
        return count


_EXPRESSIONS = ("value", "index", "start", "stop", "condition")
_BLOCKS = ("body", "otherwise")
_NESTING = (For, While, If)


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        if isinstance(statement, If):
            pending += reversed(statement.otherwise)
        if isinstance(statement, _NESTING):
            pending += reversed(statement.body)


def expressions(statement: Statement) -> list[Expr]:
    """What the statement itself evaluates."""
    if isinstance(statement, Instruction):
        return list(statement.args)
    fields = vars(statement)
    return [fields[name] for name in _EXPRESSIONS if name in fields]


def map_expressions(block: Block, function: Callable[[Expr], Expr]) -> Block:
    result = []
    for statement in block:
        fields = vars(statement).copy()
        for name, part in fields.items():
            if name in _EXPRESSIONS:
                fields[name] = function(part)
            elif name in _BLOCKS:
                fields[name] = map_expressions(part, function)
            elif name == "args":
                fields[name] = tuple(map(function, part))
        result.append(type(statement)(**fields))
    return tuple(result)
