"""What an importer gives: a model's interface, and a way to trace it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError, ModelError

if TYPE_CHECKING:
    from edgefuse.graph import Value

Pairs = tuple[tuple[str, str], ...] | Literal["auto"]
"""Inputs, each with the output that feeds it in the next run."""
_NAMES_SHOWN = 12


class Quantization(NamedTuple):
    """`real = scale * (integer - zero_point)`: numbers, or arrays along `axis`."""

    scale: float | Array
    zero_point: int | Array
    axis: int | None = None


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    """A dynamic axis is its name or None. The whole is None if the file gives no rank."""
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Detector:
    """The last step of a model that gives boxes, each with the number of its class."""

    classes: int
    drops_background: bool
    """Whether it has a further score for the background, so that class 0 is a real object."""


@dataclass(frozen=True)
class Request:
    """The arguments of `ef.load` that concern importers."""

    name: str = "the model"
    """What error messages call the file."""
    folder: Path | None = None
    """Where the file is, for data stored beside it."""
    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    custom_ops: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Each is called with a node's input Values, and its attributes as keywords. It returns a
    Value or a sequence of them."""
    state: Pairs = ()
    state_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """For inputs among `state`, a shape that they keep, whatever the file allows."""


class ModelFile(ABC):
    """A parsed and checked model. Opening one reports every operator that it lacks."""

    format: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...] = ()
    """Inputs that have a default in the file, which `trace` uses unless they are fed."""
    state: tuple[TensorSpec, ...] = ()
    """Inputs that the model feeds itself. `trace` takes them after the others."""
    stored_shapes: Mapping[str, tuple[int, ...]] = {}
    """Concrete shapes that the file suggests for inputs with dynamic axes."""
    operators: Mapping[str, int] = {}
    """How many nodes of each operator the file has."""
    metadata: Mapping[str, Any] = {}
    """Plain JSON data. `labels` is a list of names, and `mean` and `std` are lists of numbers."""
    detector: Detector | None = None
    external_files: tuple[Path, ...] = ()
    """Other files that hold part of the model."""

    def fingerprint(self) -> str | None:
        """For a model that is not a file: what only an equal model has, if that can be said."""
        return None

    @abstractmethod
    def trace(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """Builds the graph for inputs of these shapes, and returns one Value for each output.

        Each node is built inside `graph.model_node`, and each Value takes its tensor's `name`.
        """

    @abstractmethod
    def layers(self) -> list[str]:
        """The names of the main graph's computed tensors, in order, for `Request.outputs`."""


def no_such(kind: str, name: object, specs: Sequence[TensorSpec]) -> InputError:
    names = [spec.name for spec in specs]
    listed = ", ".join(f'"{known}"' for known in names[:_NAMES_SHOWN]) or "none"
    message = f'the model has no {kind} "{name}"; it has {listed}'
    if len(names) > _NAMES_SHOWN:
        from difflib import get_close_matches

        close = "".join(f', such as "{near}"' for near in get_close_matches(str(name), names, 1))
        message += f" and {len(names) - _NAMES_SHOWN} more{close}"
    return InputError(message)


def refuse_missing(name: str, missing: Sequence[tuple[str, str]]) -> None:
    """Raises one error for all the `(operator, node)` pairs that cannot be imported, if any."""
    counts = Counter(operator for operator, _ in missing)
    first = dict(reversed(missing))
    parts = [
        f'{operator} (1 node, "{first[operator]}")'
        if count == 1
        else f'{operator} ({count} nodes, first "{first[operator]}")'
        for operator, count in counts.items()
    ]
    if parts:
        several = len(parts) > 1
        listed = f"{', '.join(parts[:-1])} and {parts[-1]}" if several else parts[0]
        raise ModelError(
            f"{name} uses {len(parts)} operator{'s' * several} that edgefuse lacks: {listed}. "
            f"Supply {'them' if several else 'it'} with ef.load(..., custom_ops=...)."
        )
