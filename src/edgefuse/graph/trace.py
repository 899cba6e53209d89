"""The state of the one trace that a thread is making."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from edgefuse.dtypes import Array
from edgefuse.errors import Error, InternalError, ModelError, NeedsDataError
from edgefuse.expr import Dim, Expr, Symbols

if TYPE_CHECKING:
    from edgefuse.graph.value import Node, Value


class NotInLoopError(Exception):
    """The body of a `Loop` needs the host, or its shapes change; it must be unrolled."""


_PASSED_ON = NeedsDataError, NotInLoopError, MemoryError, Warning
"""Exceptions that steer the trace, or that are nobody's mistake."""


@dataclass(eq=False)
class Variable:
    """A tensor kept between runs. Read and assign `value`."""

    name: str
    initial: Array | None
    """None for an input that is fed back. Its shape may change from run to run."""
    entry: Value
    value: Value


@dataclass
class Trace:
    symbols: Symbols = field(default_factory=Symbols)
    examples: dict[Value, Array] | None = None
    """The data of this run's inputs, and of what has been computed from them."""
    state: Mapping[str, Array] = field(default_factory=dict)
    """The variables' present data, where it is no longer their first."""
    seen: Mapping[str, int] = field(default_factory=dict)
    """Data-dependent sizes that a device has already found for these inputs."""
    effects: list[Node] = field(default_factory=list)
    """The nodes that bind symbols, which run although no output needs them."""
    variables: dict[str, Variable] = field(default_factory=dict)
    fed_back: dict[Value, tuple[int | str | None, ...]] = field(default_factory=dict)
    """The inputs that the model feeds itself, with the shapes that are declared for them."""
    status: Value | None = None
    """An int32 scalar: zero, or one more than the position in `messages` of a failed check."""
    messages: list[str] = field(default_factory=list)
    checked: set[Value] = field(default_factory=set)
    """The originals of the conditions that `status` already covers."""
    origin: tuple[str, ...] = ()
    loop_depth: int = 0
    """How many bodies that may not run, of loops and branches, enclose what is being traced."""
    branch_depth: int = 0
    """How many of those are branches that can be cut into stages."""
    steps: dict[Value, Dim | None] = field(default_factory=dict)
    """The step number of each enclosing device loop, and the most steps that it takes."""
    unproven_slices: int = 0
    """How many slices in loops so far are only assumed to stay inside their axis."""
    nodes: int = 0
    readings: Counter[str] = field(default_factory=Counter)
    """How many times each of the model's nodes has read sizes from data."""
    sizes: dict[Expr, Dim] = field(default_factory=dict)
    """The elements of tensors that have been turned into sizes."""
    elements: dict[tuple[Value, tuple[Expr, ...]], Expr] = field(default_factory=dict)
    """The variables that stand for elements of data in the keys of `sizes`."""
    originals: dict[Value, Value] = field(default_factory=dict)
    signatures: dict[Hashable, Node] = field(default_factory=dict)
    """With `originals`, what `duplicates.original` has found so far."""

    @property
    def can_read_sizes(self) -> bool:
        return self.loop_depth == self.branch_depth


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    """The active trace. Outside one, a fresh trace that nothing keeps."""
    return _current.get() or Trace()


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


@contextmanager
def model_node(name: str, operator: str) -> Iterator[None]:
    """Marks what is built inside as coming from one of the model's nodes, errors included.

    Importers check what a file says, and raise `ModelError`. An exception that is no `Error` has
    therefore slipped past them, and is edgefuse's fault whether or not the file is sound.
    """
    trace = current_trace()
    outer, trace.origin = trace.origin, (name,)
    try:
        yield
    except Error as error:
        raise type(error)(f'node "{name}" ({operator}): {error}') from error
    except _PASSED_ON:
        raise
    except Exception as error:
        raise InternalError(
            f'node "{name}" ({operator}): {type(error).__name__}: {error}. This is a fault in '
            "edgefuse; please report it, with the model if you can"
        ) from error
    finally:
        trace.origin = outer


def call_supplied(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    """Calls a function from `custom_ops`, whose mistakes must not pass for edgefuse's own."""
    try:
        return function(*inputs, **attributes)
    except (Error, *_PASSED_ON):
        raise
    except Exception as error:
        raise ModelError(
            f"its function in custom_ops raised {type(error).__name__}: {error}"
        ) from error
