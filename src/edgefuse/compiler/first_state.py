"""The value of an input that is fed back, in a run that has none before it.

It is zeros, and the general trace gives their shape. An axis that the model ties to another input
has that input's extent. One that a run changes starts empty, and any other at 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.compiler.schedule import Schedule
from edgefuse.compiler.sizes import extents_by_key
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.importers import TensorSpec

FirstShapes = dict[str, tuple[Expr, ...]]
"""By name, in terms of the keys of the other inputs' extents."""


def first_shapes(schedule: Schedule) -> FirstShapes:
    slots = schedule.slots
    fed = [variable for variable in schedule.variables if variable.before < len(schedule.feeds)]
    given = extents_by_key(
        [(0,) * rank for rank in schedule.ranks[: len(schedule.feeds) - len(fed)]]
    )
    changing = {
        symbol
        for variable in fed
        for old, new in zip(slots[variable.before].shape, slots[variable.after].shape, strict=True)
        if old is not new
        for symbol in E.variables(old)
    }
    values = {
        x: E.symbol(key) if key in given else E.const(int(max(x.lo, x not in changing)))
        for x, key in schedule.entry.symbols
    }
    return {
        slot.name: tuple(E.substitute(size, values) for size in slot.shape)
        for slot in (slots[variable.before] for variable in fed)
    }


def shape_at(shape: Sequence[Expr], others: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """One of `FirstShapes`, given the shapes of the other inputs."""
    sizes = {E.symbol(key): size for key, size in extents_by_key(others).items()}
    return tuple(E.evaluate_size(size, sizes) for size in shape)


def zeros_for(spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """For a quantized tensor, these are its zero points."""
    zero = np.zeros((), spec.dtype)
    if spec.quantization is not None:
        _, points, axis = spec.quantization
        inner = 0 if axis is None else len(shape) - 1 - axis % len(shape)
        zero = np.asarray(points, spec.dtype).reshape(np.shape(points) + (1,) * inner)
    return np.broadcast_to(zero, shape)
