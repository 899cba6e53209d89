"""`Interpreter` and `SignatureRunner`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from edgefuse.api.backends import Backend
from edgefuse.api.inspection import model_file
from edgefuse.api.loading import Recipe
from edgefuse.compat._errors import ArgumentError, LoadError, raising
from edgefuse.compat.litert._delegates import Delegate
from edgefuse.compat.litert._details import details
from edgefuse.compat.litert._subgraph import Subgraph
from edgefuse.dtypes import Array
from edgefuse.importers.tflite.model import TFLiteFile
from edgefuse.importers.tflite.parsing import Signature
from edgefuse.source.content import Content

_Details = dict[str, Any]


class OpResolverType(Enum):
    """Whichever is chosen, the results are those of `BUILTIN_REF`."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class SignatureRunner:
    def __init__(self, subgraph: Subgraph, signature: Signature) -> None:
        self._subgraph = subgraph
        self._inputs, self._outputs = (
            dict(sorted(pairs, key=lambda pair: pair[0]))
            for pairs in (signature.inputs, signature.outputs)
        )

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise ArgumentError(f"the signature takes {list(self._inputs)}, not {list(inputs)}")
        subgraph = self._subgraph
        by_index = {subgraph.index(self._inputs[name]): value for name, value in inputs.items()}
        for index, value in by_index.items():
            subgraph.resize(index, np.shape(value), strict=False)
        subgraph.allocate(describe=False)
        for index, value in by_index.items():
            subgraph.write(index, value)
        subgraph.invoke()
        return {name: subgraph.view(subgraph.index(y)).copy() for name, y in self._outputs.items()}

    def get_input_details(self) -> dict[str, _Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, _Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._outputs.items()}


class Interpreter:
    """`backend` is as for `edgefuse.load`. Other `experimental_` options have no effect."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *,
        backend: Backend = "auto",
        **experimental: object,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise ArgumentError("give either model_path or model_content")
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise ArgumentError(f'Interpreter has no option "{unknown[0]}"')
        if experimental_delegates:
            if not all(isinstance(delegate, Delegate) for delegate in experimental_delegates):
                raise ArgumentError("delegates must come from edgefuse.compat.litert.load_delegate")
            backend = [name for delegate in experimental_delegates for name in delegate.backends]
        with raising(LoadError):
            # Opened now: the path may be gone, or another file's, by the time that it is compiled.
            self._recipe = Recipe(Content(source), backend, threads=num_threads)
            # It never runs. It holds the variables, which all signatures share.
            self._owner = replace(self._recipe, backend="reference").open()
            file = model_file(self._owner)
        if not isinstance(file, TFLiteFile):
            raise LoadError(f"the model's format is {file.format}, not tflite: use edgefuse.load")
        self._contents, self._keep = file.contents, experimental_preserve_all_tensors
        main = self._contents.subgraphs[0]
        whole = Signature(main, *([(x.name, x) for x in xs] for xs in (main.inputs, main.outputs)))
        self._main = Subgraph(self._contents, whole, self._recipe, self._owner, self._keep)
        self._subgraphs = {0: self._main}

    def allocate_tensors(self) -> None:
        """Compiles the model, or finds it in the cache."""
        self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def get_input_details(self) -> list[_Details]:
        return list(map(self._main.details, self._main.graph.inputs))

    def get_output_details(self) -> list[_Details]:
        return list(map(self._main.details, self._main.graph.outputs))

    def num_subgraphs(self) -> int:
        return len(self._contents.subgraphs)

    def get_tensor_details(self, subgraph_index: int = 0) -> list[_Details]:
        if not 0 <= subgraph_index < self.num_subgraphs():
            raise ArgumentError(f"the model has no sub-graph {subgraph_index}")
        tensors = self._contents.subgraphs[subgraph_index].tensors
        if subgraph_index in self._subgraphs:
            return list(map(self._subgraphs[subgraph_index].details, tensors))
        return [details(tensor, n, tensor.shape) for n, tensor in enumerate(tensors)]

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy."""
        if subgraph_index not in self._subgraphs:
            raise ArgumentError(f"sub-graph {subgraph_index} has no signature runner")
        return self._subgraphs[subgraph_index].view(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own memory. Call it again after each `invoke`."""
        return lambda: self._main.view(tensor_index)

    def reset_all_variables(self) -> None:
        self._owner.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(dict(each.inputs)), "outputs": sorted(dict(each.outputs))}
            for key, each in self._contents.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        signatures = self._contents.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key is None or signature_key not in signatures:
            raise ArgumentError(f"name one of the model's signatures: {list(signatures)}")
        signature = signatures[signature_key]
        position = self._contents.subgraphs.index(signature.subgraph)
        if position not in self._subgraphs:
            recipe = replace(self._recipe, signature=signature_key)
            with raising(LoadError):
                subgraph = Subgraph(self._contents, signature, recipe, self._owner, self._keep)
            self._subgraphs[position] = subgraph
        return SignatureRunner(self._subgraphs[position], signature)
