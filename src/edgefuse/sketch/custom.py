"""The caller's own operators: functions of `ef.ops`, and NumPy functions that run on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from edgefuse import graph
from edgefuse import operators as library
from edgefuse.dtypes import Array, dtype_of
from edgefuse.errors import InputError, NeedsPythonError
from edgefuse.reference import fold
from edgefuse.sketch.values import invoke, unwrapped, wrapped


def call_custom(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    """What an importer calls for a node: the caller's function sees only public values."""
    results = function(*wrapped(inputs), **wrapped(attributes))
    return unwrapped(results)


class HostOp:
    """A NumPy function as an operator. It is called once more for each new trace, which is how the
    types of its results become known. Their extents may depend on the data."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return invoke(self._trace, inputs, attributes, self)

    def _results(
        self, inputs: Sequence[Any], attributes: dict[str, Any]
    ) -> tuple[list[Array], bool]:
        """The results, and whether they came as a sequence."""
        try:
            results = self._function(*inputs, **attributes)
            several = isinstance(results, list | tuple)
            arrays = [np.array(y) for y in (results if several else [results])]
            for array in arrays:
                dtype_of(array.dtype)
        except Exception as error:
            raise InputError(
                f"the host function {self.__name__} failed: {type(error).__name__}: {error}"
            ) from error
        return arrays, several

    def _trace(self, *inputs: Any, **attributes: Any) -> Any:
        if graph.current_trace().loop_depth:
            raise graph.NotInLoopError
        places = [n for n, x in enumerate(inputs) if isinstance(x, graph.Value)]
        tensors = [inputs[n] for n in places]
        if graph.current_trace().examples is None and not all(x.is_constant for x in tensors):
            raise NeedsPythonError(self.__name__)
        others = [None if n in places else x for n, x in enumerate(inputs)]

        def call(arrays: Sequence[Array]) -> tuple[list[Array], bool]:
            arguments = others.copy()
            for n, array in zip(places, arrays, strict=True):
                arguments[n] = np.array(array)  # Its own, so that it may change or keep them.
            return self._results(arguments, attributes)

        first, several = call([fold(x) if x.is_constant else library.example(x) for x in tensors])
        kinds, unused = [(y.dtype, y.ndim) for y in first], [first]

        def run(*arrays: Array) -> list[Array]:
            results = unused.pop() if unused else call(arrays)[0]
            if (found := [(y.dtype, y.ndim) for y in results]) != kinds:
                raise InputError(
                    f"the host function {self.__name__} gave types and ranks {kinds} at first, "
                    f"and now {found}"
                )
            return results

        outputs = [([None] * ndim, dtype_of(dtype)) for dtype, ndim in kinds]
        results = library.host(self.__name__, run, tensors, outputs)
        unused.clear()
        return list(results) if several else results[0]


def host_op(function: Callable[..., Any]) -> HostOp:
    """Makes a NumPy function an operator, for `custom_ops` or a Builder."""
    if not callable(function):
        raise InputError(f"host_op takes a function, not {type(function).__name__}")
    return HostOp(function)
