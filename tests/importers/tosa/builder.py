"""Builds small TOSA files."""

import numpy as np

from edgefuse.exporters.tosa.writing import serialize
from edgefuse.importers.tosa.records import DTYPES, Block, Operation, Tensor, encode

_TYPES = {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "int64": "INT48"}


def type_of(array):
    return _TYPES.get(array.dtype.name, array.dtype.name.upper())


class BlockBuilder:
    def __init__(self, name="main"):
        self.name, self.operations, self.tensors, self.feeds = name, [], {}, {}

    def declare(self, type, shape, data=b"", variable=None):
        name = f"{self.name}{len(self.tensors)}"
        self.tensors[name] = Tensor(name, type, tuple(shape), data, variable)
        return name

    def input(self, array, shape=None):
        array = np.asarray(array)
        name = self.declare(type_of(array), shape or array.shape)
        self.feeds[name] = array
        return name

    def const(self, values, type=None):
        array = np.asarray(values, type and DTYPES[type].numpy)
        type = type or type_of(array)
        name = self.declare(type, array.shape, encode(array, type))
        self.operations.append(
            Operation("CONST_SHAPE" if type == "SHAPE" else "CONST", (), (name,))
        )
        return name

    def variable(self, label, array):
        return self.declare(type_of(array), array.shape, encode(array, type_of(array)), label)

    def add(self, operator, inputs, outputs, **attributes):
        self.operations.append(Operation(operator, tuple(inputs), tuple(outputs), attributes))
        return outputs

    def op(self, operator, inputs, type=None, shape=None, **attributes):
        """The result has the type and shape of the first input, unless they are given."""
        first = self.tensors[inputs[0]]
        result = self.declare(type or first.type, first.shape if shape is None else shape)
        return self.add(operator, inputs, [result], **attributes)[0]

    def block(self, *outputs):
        return Block(self.name, tuple(self.operations), self.tensors, tuple(self.feeds), outputs)

    def build(self, *outputs, callees=(), version=(1, 0)):
        return serialize([self.block(*outputs), *callees], version)
