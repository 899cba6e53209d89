"""PyArmNN's parsers, which open a model file and describe its inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.compat._errors import RunError, raising
from edgefuse.compat._shapes import Shape, output_shapes
from edgefuse.compat.armnn._tensors import Binding, tensor_info
from edgefuse.compiler.samples import sample_for, shapes_of
from edgefuse.importers import ModelFile, TensorSpec
from edgefuse.importers.tflite.model import TFLiteFile
from edgefuse.source.content import Content
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin


@dataclass(frozen=True)
class INetwork:
    content: Content
    inputs: dict[str, Binding]
    outputs: dict[str, Binding]


@dataclass
class TfLiteParserOptions:
    """Kept, with no effect: shapes are always inferred, and a missing operator is an error."""

    m_InferAndValidate: bool = False
    m_StandInLayerForUnsupported: bool = False


def _bindings(
    file: ModelFile, specs: Sequence[TensorSpec], shapes: dict[str, Shape]
) -> dict[str, Binding]:
    ids = {spec.name: n for n, spec in enumerate(specs)}
    if isinstance(file, TFLiteFile):
        # Arm NN's own numbers, since some scripts have them written in.
        ids = {tensor.name: n << 8 for n, tensor in enumerate(file.contents.subgraphs[0].tensors)}
    return {spec.name: (ids[spec.name], tensor_info(spec, shapes[spec.name])) for spec in specs}


def _binding(bindings: dict[str, Binding], kind: str, name: str) -> Binding:
    if name not in bindings:
        raise RunError(f'the model has no {kind} "{name}"; it has {list(bindings)}')
    return bindings[name]


class _Parser:
    _parsed: INetwork | None = None

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        """Arm NN has no dynamic axes: they take the sizes in the file, or else 1."""
        with raising(RunError):
            content = Content(graphFile)
            file = Origin(content).open()
            sample = sample_for(Interface.of(file), file.stored_shapes)
            shapes = shapes_of(sample)
            self._parsed = INetwork(
                content,
                _bindings(file, file.inputs, shapes),
                _bindings(file, file.outputs, output_shapes(file, shapes)),
            )
        return self._parsed

    def _network(self, subgraph: int = 0) -> INetwork:
        if self._parsed is None:
            raise RunError("call CreateNetworkFromBinaryFile first")
        if subgraph != 0:
            raise RunError(f"a network is one sub-graph, number 0, not {subgraph}")
        return self._parsed


class ITfLiteParser(_Parser):
    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        pass

    def GetSubgraphCount(self) -> int:
        """Always 1: scripts pass `GetSubgraphCount() - 1` to mean the main graph."""
        self._network()
        return 1

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._network(subgraphId).inputs)

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._network(subgraphId).outputs)

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return _binding(self._network(subgraphId).inputs, "input", name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return _binding(self._network(subgraphId).outputs, "output", name)


class IOnnxParser(_Parser):
    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return _binding(self._network().inputs, "input", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return _binding(self._network().outputs, "output", name)
