"""The primitives. Every operator of every format is built from these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from edgefuse import expr as E
from edgefuse.dtypes import Array, DType
from edgefuse.expr import Dim, Expr, Shape

if TYPE_CHECKING:
    from edgefuse.graph.graph import Graph

Index = tuple[Expr, ...]
ReduceKind = Literal["add", "mul", "min", "max"]


@lru_cache(maxsize=256)
def operand(position: int, dtype: DType) -> Expr:
    """Stands for the element of a node's input, in a `Map`, `Gather` or `Scatter`."""
    return E.var(f"in{position}", dtype)


def axes_of(shape: Shape) -> Index:
    """Stands for the coordinates of the element being computed."""
    return _axes(E.exprs(shape))


@lru_cache(maxsize=1024)
def _axes(extents: Index) -> Index:
    return tuple(E.coordinate(f"axis{n}", extent) for n, extent in enumerate(extents))


def bind_axes(shape: Shape, index: Index) -> dict[Expr, Expr]:
    """What each of `axes_of(shape)` stands for at `index`. An axis of extent one is a constant."""
    return {axis: at for axis, at in zip(axes_of(shape), index, strict=True) if axis.op == "var"}


class Primitive:
    """What a node does, apart from the tensors that it does it to."""


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    data: Array


@dataclass(frozen=True)
class Map(Primitive):
    """An expression of `operand`s and `axes_of` the output. Inputs broadcast as in NumPy."""

    expr: Expr


class View(Primitive):
    """Moves elements and computes nothing."""

    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        """Where the output's element `index` is in the input, and whether it is there at all."""
        raise NotImplementedError


class Rearrangement(View):
    """A view that keeps every element exactly once."""

    def destination(self, index: Index, before: Shape, after: Shape) -> Index:
        """Where the input's element `index` goes."""
        raise NotImplementedError


@lru_cache(maxsize=1024)
def matching_axes(old: Index, new: Index) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
    """Splits a reshape into independent ones: pairs of axis runs that hold equally many elements.

    Axes of extent one belong to no run.
    """
    left = [axis for axis, extent in enumerate(old) if extent is not E.ONE]
    right = [axis for axis, extent in enumerate(new) if extent is not E.ONE]
    ends = {_volume(new, right[:count]): count for count in range(len(right), 0, -1)}
    runs, start, first = [], 0, 0
    for count in range(1, len(left)):
        end = ends.get(_volume(old, left[:count]), 0)
        if first < end < len(right):
            runs.append((left[start:count], right[first:end]))
            start, first = count, end
    return runs + [(left[start:], right[first:])] * bool(left or right)


def _volume(extents: Index, axes: Sequence[int]) -> Expr:
    return math.prod([extents[axis] for axis in axes], start=E.ONE)


@lru_cache(maxsize=4096)
def _reshaped(index: Index, old: Index, new: Index) -> Index:
    result = [E.ZERO] * len(new)
    for ours, theirs in matching_axes(old, new):
        position = E.flatten([index[n] for n in ours], [old[n] for n in ours])
        for axis, part in zip(theirs, E.unflatten(position, [new[n] for n in theirs]), strict=True):
            result[axis] = part
    return tuple(result)


@dataclass(frozen=True)
class Reshape(Rearrangement):
    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        return self.destination(index, after, before), E.TRUE

    def destination(self, index: Index, before: Shape, after: Shape) -> Index:
        return _reshaped(tuple(index), E.exprs(before), E.exprs(after))


@dataclass(frozen=True)
class Transpose(Rearrangement):
    perm: tuple[int, ...]

    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        return tuple(index[self.perm.index(axis)] for axis in range(len(index))), E.TRUE

    def destination(self, index: Index, before: Shape, after: Shape) -> Index:
        return tuple(index[axis] for axis in self.perm)


@dataclass(frozen=True)
class Slice(View):
    starts: Shape
    steps: tuple[int, ...]

    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        parts = zip(index, self.starts, self.steps, strict=True)
        return tuple(position * step + start for position, start, step in parts), E.TRUE


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of a tensor of `shape` that broadcasts to `index`."""
    pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple(E.ZERO if E.same(size, 1) else position for position, size in pairs)


@dataclass(frozen=True)
class Broadcast(View):
    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        return broadcast_index(index, before), E.TRUE


@dataclass(frozen=True)
class Pad(View):
    """Puts `before` elements of the constant `fill` ahead of each axis, and the rest after it."""

    before: Shape
    fill: Expr

    def source(self, index: Index, before: Shape, after: Shape) -> tuple[Index, Expr]:
        inner = tuple(position - n for position, n in zip(index, self.before, strict=True))
        valid = E.TRUE
        for position, lead, old, new in zip(inner, self.before, before, after, strict=True):
            if E.as_expr(lead) is not E.ZERO:
                valid &= position >= 0
            if E.as_expr(new - old - lead) is not E.ZERO:
                valid &= position < old
        return inner, valid


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int


@dataclass(frozen=True)
class Gather(Primitive):
    """`out[i] = inputs[0][index]`, where `index` is built from `axes_of` the output and from
    `operand`s 1 and up, which broadcast to the output. It is always in range."""

    index: Index


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of `inputs[0]` into which each element of `inputs[1]` goes, in row-major order.

    `index` is built from `axes_of` the updates and from `operand`s 2 and up, which broadcast to
    the updates. It is always in range. `kind` combines the update with what is there.
    """

    index: Index
    kind: ReduceKind | Literal["set"]
    unique: bool = False
    """No two updates go to one place, so their order is free."""


@dataclass(frozen=True)
class Update(Primitive):
    """A `Scatter` that sets elements of the graph's input `inputs[0]` in place, in any order.

    Nothing else reads the elements that it replaces.
    """

    index: Index


@dataclass(frozen=True)
class Window:
    """A sliding window over the spatial axes. The output's shape implies the padding after."""

    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    before: Shape = ()

    @property
    def is_identity(self) -> bool:
        """Whether each output reads just the input that has its own coordinates."""
        return set(self.size + self.stride) <= {1} and set(E.exprs(self.before)) <= {E.ZERO}

    def position(self, axis: int, output: Expr, tap: E.Operand) -> Expr:
        """The input coordinate under `tap` of the window at `output`. It may be in the padding."""
        return output * self.stride[axis] + E.as_expr(tap) * self.dilation[axis] - self.before[axis]

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def after(self, axis: int, inputs: Dim, outputs: Dim) -> Dim:
        """The padding that the last window reaches into; negative if it stops short."""
        return (outputs - 1) * self.stride[axis] + self.span(axis) - self.before[axis] - inputs

    def cropped(self, inputs: Shape, outputs: Shape) -> tuple[Window, list[range]]:
        """The window without the outer taps that only ever meet padding, and the taps it keeps."""
        taps = [
            self._useful_taps(n, *pair) for n, pair in enumerate(zip(inputs, outputs, strict=True))
        ]
        parts = list(zip(taps, self.dilation, self.before, strict=True))
        dilation = tuple(step if len(kept) > 1 else 1 for kept, step, _ in parts)
        before = tuple(lead - kept.start * step for kept, step, lead in parts)
        return Window(tuple(map(len, taps)), self.stride, dilation, before), taps

    def _useful_taps(self, axis: int, inputs: Dim, outputs: Dim) -> range:
        size, step, before = self.size[axis], self.dilation[axis], self.before[axis]
        if not (isinstance(inputs, int) and isinstance(outputs, int) and isinstance(before, int)):
            return range(size)
        first = max(-(((outputs - 1) * self.stride[axis] - before) // step), 0)
        first = min(first, before // step, size - 1)  # The padding left may not be negative.
        return range(first, max(min((inputs - 1 + before) // step + 1, size), first + 1))


@dataclass(frozen=True)
class Contract(Primitive):
    """Matrix products and every convolution.

    Takes `x (N, *spatial, G, C)` and `w (G, M, *window, C)` to `(N, *spatial', G, M)`: the sum
    over the window and `C` of `(x - x_zero) * (w - w_zero)`. Padding adds nothing.
    """

    window: Window = Window()
    x_zero: int = 0
    w_zero: int = 0
    is_exact: bool = False
    """The products must be summed as they are, because an exact result decides something."""
    of_halves: bool = False
    """The file has float16 operands, so a kernel may round these to float16."""


BLOCK_STEP = 16
"""A `BlockProduct`'s block is a multiple of this, so its codes fill whole 32-bit words."""
LEAST_REACH = 1e-36
"""A block no larger than this rounds to zeros, as `127 / reach` could overflow."""


@dataclass(frozen=True)
class BlockProduct(Primitive):
    """A matrix product with constant weights of `bits` bits, scaled in blocks along the depth.

    Takes `x (M, K)`, float32 or int8, and the constants `codes (N, K * bits / 8)`, `scales` and
    `zeros (N, K / block)` to the float32 `(M, N)`: the sum over `K` of `x * (code - zero) * scale`.
    Codes are unsigned and packed in uint8, lowest bits first. Scales are float32, and zero points
    are uint8, or float32 where the input is multiplied as floats.
    """

    bits: int
    block: int
    rounds_input: bool = False
    """Each block of `x`, whose largest magnitude is `reach`, is first rounded to the int8 values
    `rint(x * (127 / reach))`, which stand for steps of `reach / 127`."""


@dataclass(frozen=True)
class Pool(Primitive):
    """Reduces each window of `(N, *spatial, C)`. Padding takes no part."""

    kind: ReduceKind
    window: Window


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces `axes`, which stay with extent one."""

    kind: ReduceKind
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Scan(Primitive):
    """The running reduction along `axis`, each element included."""

    kind: ReduceKind
    axis: int


@dataclass(frozen=True)
class Sort(Primitive):
    """The int32 positions of the first elements along the last axis, in sorted order.

    The output's last extent says how many. Ties keep their order, and NaN is the greatest value.
    """

    descending: bool


@dataclass(frozen=True)
class Compact(Primitive):
    """The int32 positions of a bool vector's true elements. The output's extent counts them."""


@dataclass(frozen=True)
class Suppress(Primitive):
    """Non-maximum suppression: the int32 positions of the boxes that each class keeps.

    Takes `boxes (N, B, 4)`, each a lower and an upper corner, `scores (N, classes, B)`, and two
    scalars, `most` and `most_overlap`. It goes through a class's boxes from the highest score
    down, ties in their order, and leaves out those whose score is NaN. It keeps a box unless its
    intersection over union with a kept one is above `most_overlap`, until it has `most` of them.
    The output is `(N, classes, length)`, padded with -1.
    """

    inclusive: bool
    """Whether an overlap of exactly `most_overlap` is too much as well."""


@dataclass(frozen=True, eq=False)
class Loop(Primitive):
    """Runs `body` until `count` steps are done or, if `conditional`, carried value 0 is false.

    Inputs: the first values of the `carried` tensors, then tensors that the body only reads.
    The body takes the int32 step number and then all of those. It gives the next carried values,
    then values to stack. Outputs: the last carried values, then the stacks, `count` long.
    """

    body: Graph
    carried: int
    count: Dim | None
    conditional: bool


@dataclass(frozen=True, eq=False)
class Host(Primitive):
    """A NumPy function, run between two stages.

    `keys[output][axis]` names the symbol that each data-dependent extent binds, else None.
    """

    name: str
    function: Callable[..., Sequence[Array]]
    keys: tuple[tuple[str | None, ...], ...]


@dataclass(frozen=True, eq=False)
class Bind(Primitive):
    """Reads the elements of an integer tensor into the symbols `keys`. It has no output."""

    keys: tuple[str, ...]
