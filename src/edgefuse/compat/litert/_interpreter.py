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
from edgefuse.compat._takeover import overridden
from edgefuse.compat.litert._delegates import Delegate
from edgefuse.compat.litert._details import details, element_type
from edgefuse.compat.litert._subgraph import Subgraph
from edgefuse.dtypes import Array
from edgefuse.importers.tflite.model import TFLiteFile
from edgefuse.importers.tflite.parsing import Signature
from edgefuse.source.content import Content

_Details = dict[str, Any]


class _UnknownOptionError(ArgumentError, TypeError):
    pass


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
    """`backend` is as for `edgefuse.load`. The options that steer XNNPACK have no effect."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        backend: Backend = "auto",
        **unknown: object,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise ArgumentError("give either model_path or model_content")
        if unknown:
            raise _UnknownOptionError(f'Interpreter has no option "{next(iter(unknown))}"')
        self.experimental_compress_quantization_zero_points = bool(
            experimental_compress_quantization_zero_points
        )
        if experimental_delegates:
            if not all(isinstance(delegate, Delegate) for delegate in experimental_delegates):
                raise ArgumentError("delegates must come from edgefuse.compat.litert.load_delegate")
            backend = [name for delegate in experimental_delegates for name in delegate.backends]
        with raising(LoadError):
            # Opened now: the path may be gone, or another file's, by the time that it is compiled.
            self._recipe = overridden(Recipe(Content(source), backend, threads=num_threads))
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
        brief = self.experimental_compress_quantization_zero_points
        if subgraph_index in self._subgraphs:
            return [self._subgraphs[subgraph_index].details(tensor, brief) for tensor in tensors]
        return [details(tensor, n, tensor.shape, brief) for n, tensor in enumerate(tensors)]

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> _Details:
        """Model tools call this and the next two, although they are private."""
        return self.get_tensor_details(subgraph_index)[tensor_index]

    def _get_ops_details(self) -> list[_Details]:
        main = self._main
        return [
            {
                "index": n,
                "op_name": op.operator,
                "inputs": np.array([main.index(x) if x else -1 for x in op.inputs], np.int32),
                "outputs": np.array(list(map(main.index, op.outputs)), np.int32),
                "operand_types": [element_type(x) for x in op.inputs if x],
                "result_types": list(map(element_type, op.outputs)),
            }
            for n, op in enumerate(main.graph.operations)
        ]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {
                side: {name: each.subgraph.tensors.index(x) for name, x in sorted(dict(xs).items())}
                for side, xs in (("inputs", each.inputs), ("outputs", each.outputs))
            }
            for key, each in self._contents.signatures.items()
        }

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


class InterpreterWithCustomOps(Interpreter):
    """Registerers are native code for LiteRT, so they are not called. A model that needs one of
    their operators fails to load, and the error names that operator."""

    def __init__(self, custom_op_registerers: object = None, **options: Any) -> None:
        super().__init__(**options)
