"""One sub-graph of a file as LiteRT shows it: tensors by index, which keep their data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import share_variables, variables_of
from edgefuse.api.loading import Recipe
from edgefuse.compat._errors import ArgumentError, RunError, raising
from edgefuse.compat._shapes import Shape, output_shapes
from edgefuse.compat._takeover import announce
from edgefuse.compat.litert._details import details, element_type
from edgefuse.dtypes import Array
from edgefuse.importers import Request
from edgefuse.importers.tflite.model import TFLiteFile
from edgefuse.importers.tflite.parsing import Contents, Signature
from edgefuse.importers.tflite.tensors import Tensor, stored_value
from edgefuse.reference import fold


class Subgraph:
    def __init__(
        self, contents: Contents, signature: Signature, recipe: Recipe, owner: ef.Model, keep: bool
    ) -> None:
        """`recipe` loads it, `owner` holds the file's variables, and `keep` returns every layer."""
        self._contents, self._owner = contents, owner
        self.graph = signature.subgraph
        self._indices = {tensor: n for n, tensor in enumerate(self.graph.tensors)}
        self._by_name = {tensor.name: tensor for tensor in self.graph.tensors}
        self._inputs, self._outputs = dict(signature.inputs), dict(signature.outputs)
        self._by_name.update({**self._inputs, **self._outputs})
        self._recipe = recipe
        self._layers = list(dict.fromkeys([*self._outputs, *self._file().layers()]))
        if keep:
            self._recipe = replace(recipe, outputs=self._layers)
            self._outputs = {name: self._by_name[name] for name in self._layers}
        self._shapes = {tensor: tensor.shape for tensor in self.graph.tensors}
        self._data: dict[Tensor, Array] = {}
        self._model: ef.Model | None = None
        self._is_relaxed = self._is_allocated = False

    def index(self, tensor: Tensor) -> int:
        return self._indices[tensor]

    def details(self, tensor: Tensor, brief: bool = False) -> dict[str, Any]:
        return details(tensor, self._indices[tensor], self._shapes[tensor], brief)

    def resize(self, index: int, sizes: Sequence[int], strict: bool) -> None:
        tensor, shape = self._tensor(index), tuple(int(size) for size in sizes)
        if tensor not in self._inputs.values():
            raise ArgumentError(f'tensor {index}, "{tensor.name}", is not an input')
        if min(shape, default=0) < 0:
            raise ArgumentError(f"{shape} is not a shape")
        if strict and not _fits(tensor, shape):
            raise RunError(
                f'"{tensor.name}" has the shape {tensor.signature}, which {shape} is not'
            )
        if shape != self._shapes[tensor]:
            self._shapes[tensor], self._is_allocated = shape, False

    def allocate(self, *, describe: bool = True) -> None:
        """`describe` works out the shapes of results, for scripts that ask before a run."""
        if self._is_allocated:
            return
        shapes = {name: self._shapes[tensor] for name, tensor in self._inputs.items()}
        relax = not all(_fits(self._inputs[name], shape) for name, shape in shapes.items())
        with raising(RunError):
            if self._model is None or relax > self._is_relaxed:
                source = self._file(self._recipe.outputs) if relax else self._recipe.source
                is_first = self._model is None
                self._model = replace(self._recipe, source=source, shapes=shapes).load()
                self._is_relaxed = relax
                share_variables(self._model, self._owner)
                if is_first:
                    announce(self._model)
            if describe and not self._shapes_are_stored():
                found = output_shapes(self._file(self._layers), shapes)
                self._shapes.update((self._by_name[name], found[name]) for name in found)
        for tensor in (*self._inputs.values(), *self._outputs.values()):
            if tensor not in self._data or self._data[tensor].shape != self._shapes[tensor]:
                self._data[tensor] = np.zeros(self._shapes[tensor], element_type(tensor))
        self._is_allocated = True

    def invoke(self) -> None:
        if self._model is None or not self._is_allocated:
            raise RunError("call allocate_tensors() before invoke()")
        with raising(RunError):
            results = self._model.run({name: self._data[x] for name, x in self._inputs.items()})
        for name, result in results.items():
            self._data[self._outputs[name]] = result
            self._shapes[self._outputs[name]] = result.shape

    def write(self, index: int, value: Any) -> None:
        tensor, array = self._tensor(index), np.asarray(value)
        if tensor not in self._inputs.values():
            raise ArgumentError(f'tensor {index}, "{tensor.name}", is not an input')
        place = self.view(index)
        if (array.dtype, array.shape) != (place.dtype, place.shape):
            raise ArgumentError(
                f'tensor {index}, "{tensor.name}", is {place.dtype} of shape {place.shape}, not '
                f"{array.dtype} of shape {array.shape}"
            )
        np.copyto(place, array)

    def view(self, index: int) -> Array:
        tensor = self._tensor(index)
        if tensor.is_variable:
            position = self._contents.subgraphs.index(self.graph)
            name = f"{position}/{tensor.name}" if position else tensor.name
            first = np.full(tensor.shape, tensor.zero_point * (tensor.type == "int8"))
            return variables_of(self._owner).get(name, first.astype(element_type(tensor)))
        if tensor.data is not None and tensor not in self._data:
            return fold(stored_value(tensor))
        if not self._is_allocated:
            raise ArgumentError("call allocate_tensors() first")
        if tensor not in self._data:
            raise ArgumentError(
                f'tensor {index}, "{tensor.name}", is not kept after a run. Ask for that with '
                "Interpreter(..., experimental_preserve_all_tensors=True)"
            )
        return self._data[tensor]

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.graph.tensors):
            raise ArgumentError(
                f"there are {len(self.graph.tensors)} tensors, so no tensor {index}"
            )
        return self.graph.tensors[index]

    def _shapes_are_stored(self) -> bool:
        """Converters leave out the shapes of what custom operators return."""
        as_stored = all(self._shapes[x] == x.shape for x in self.graph.tensors)
        return as_stored and all(
            y.shape and None not in y.signature[1:] for y in self.graph.outputs
        )

    def _file(self, outputs: Sequence[str] | None = None) -> TFLiteFile:
        """The file, with inputs of any shape: LiteRT resizes axes that the file calls fixed."""
        names = None if outputs is None else tuple(outputs)
        file = TFLiteFile(self._contents, Request(signature=self._recipe.signature, outputs=names))
        file.inputs = tuple(replace(spec, shape=None) for spec in file.inputs)
        return file


def _fits(tensor: Tensor, shape: Shape) -> bool:
    pairs = zip(tensor.signature, shape, strict=False)
    return len(shape) == len(tensor.signature) and all(a in (None, b) for a, b in pairs)
