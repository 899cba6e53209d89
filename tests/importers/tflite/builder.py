"""Builds TFLite files through LiteRT's object API.

graph = GraphBuilder()
x = graph.input(graph.random((2, 3), "int8"), scale=0.1, zero_point=5)
y = graph.add("ADD", [x, x], graph.tensor("int8", scale=0.2), options("Add"))
graph.output(y)
assert_equals_litert(graph, backend)
"""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def options(name, **fields):
    """`options("Conv2D", stride_w=2)` is a `Conv2DOptions` table."""
    table = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        first, *rest = field.split("_")
        attribute = first + "".join(word.title() for word in rest)
        assert hasattr(table, attribute), f"{name}Options has no {field}"
        setattr(table, attribute, value)
    return table


def serialize(model, identifier=b"TFL3", *, defaults=False):
    """With `defaults`, fields are written even when they have their default value."""
    builder = flatbuffers.Builder(1024)
    builder.ForceDefaults(defaults)
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def _stored_bytes(data, dtype):
    if dtype not in PACKED_BITS:
        return np.frombuffer(data.tobytes(), np.uint8)
    bits = np.unpackbits(data.astype(np.uint8).reshape(-1, 1), axis=1, bitorder="little")
    return np.packbits(bits[:, : PACKED_BITS[dtype]], bitorder="little")


class GraphBuilder:
    """One sub-graph. A tensor is its position; `feeds` has the data given for the inputs."""

    def __init__(self, seed=0, parent=None):
        self.rng = parent.rng if parent else np.random.default_rng(seed)
        if parent:
            self.model = parent.model
        else:
            self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[])
            self.model.buffers, self.model.signatureDefs = [schema.BufferT()], []
        self.index = len(self.model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        self.feeds = {}

    def subgraph(self):
        """Another sub-graph of the same file."""
        return GraphBuilder(parent=self)

    def random(self, shape, dtype="float32", low=None, high=None):
        """Seeded data from `low` to `high`: by default -2 to 2, or all of a small integer type."""
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        integer = "int" in dtype
        least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if integer else (-2, 2)
        low = max(least, -(1 << 15)) if low is None else low
        high = min(most, 1 << 15) if high is None else high
        if integer:
            return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))
        return np.asarray(self.rng.uniform(low, high, shape)).astype(dtype)

    def tensor(self, dtype, shape=(), *, scale=None, zero_point=0, axis=0, name=None, **fields):
        """Declares a tensor. LiteRT works out the shapes of computed ones."""
        position = len(self.graph.tensors)
        tensor = schema.TensorT(
            shape=list(shape),
            type=getattr(schema.TensorType, str(dtype).upper()),
            name=name or f"t{position}",
            **fields,
        )
        if scale is not None:
            scales = np.atleast_1d(np.asarray(scale, np.float32))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales,
                zeroPoint=np.broadcast_to(zero_point, scales.shape).astype(np.int64),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(tensor)
        return position

    def input(self, data, **declared):
        position = self.tensor(data.dtype.name, data.shape, **declared)
        self.graph.inputs.append(position)
        self.feeds[self.name_of(position)] = data
        return position

    def constant(self, data, dtype=None, **declared):
        """A list becomes int32. `dtype` may also be a packed type, such as int4."""
        if not isinstance(data, np.ndarray | np.generic):
            data = np.array(data, np.int32 if dtype in (None, *PACKED_BITS) else dtype)
        dtype = dtype or data.dtype.name
        self.model.buffers.append(schema.BufferT(data=_stored_bytes(data, dtype)))
        return self.tensor(dtype, data.shape, buffer=len(self.model.buffers) - 1, **declared)

    def variable(self, dtype, shape, **declared):
        return self.tensor(dtype, shape, isVariable=True, **declared)

    def add(self, operator, inputs, outputs, table=None, *, custom=None, version=1, **fields):
        """Adds a node and returns `outputs`, a tensor or a list. An input may be None.

        An operator that is not a builtin is custom, and `custom` has its options' bytes.
        """
        number = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(
            deprecatedBuiltinCode=min(number, 127), builtinCode=number, version=version
        )
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode = operator
        self.model.operatorCodes.append(code)
        node = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=[-1 if x is None else x for x in inputs],
            outputs=outputs if isinstance(outputs, list) else [outputs],
            customOptions=None if custom is None else np.frombuffer(custom, np.uint8),
            **fields,
        )
        kind = type(table).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, kind):
            node.builtinOptionsType, node.builtinOptions = vars(schema.BuiltinOptions)[kind], table
        elif table is not None:
            node.builtinOptions2Type = vars(schema.BuiltinOptions2)[kind]
            node.builtinOptions2 = table
        self.graph.operators.append(node)
        return outputs

    def output(self, *tensors):
        self.graph.outputs.extend(tensors)

    def case(self, operator, inputs, dtype, table=None, *, label="", version=1, **declared):
        """Adds a node whose one result is an output, named so that a failure says which it was."""
        name = f"{operator} {label} #{len(self.graph.tensors)}"
        result = self.tensor(dtype, name=name, **declared)
        self.output(self.add(operator, inputs, result, table, version=version))
        return result

    def signature(self, key, inputs, outputs):
        """Names this sub-graph, and its tensors by two dicts."""
        maps = [
            [schema.TensorMapT(name=name, tensorIndex=n) for name, n in named.items()]
            for named in (inputs, outputs)
        ]
        self.model.signatureDefs.append(
            schema.SignatureDefT(
                inputs=maps[0], outputs=maps[1], signatureKey=key, subgraphIndex=self.index
            )
        )

    def name_of(self, tensor):
        return self.graph.tensors[tensor].name

    def build(self):
        return serialize(self.model)
