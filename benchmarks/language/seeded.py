"""Decoders with seeded weights, in the graph that onnxruntime-genai writes for int4.

They stand in for real files where those cannot be fetched. Their speed is that of a trained model
of the same sizes, and their text is noise.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_BLOCK, _POSITIONS = 32, 8192
_MICROSOFT = "com.microsoft"


class Sizes(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int


SIZES = {
    "seeded-135m": Sizes(30, 576, 1536, 9, 3, 64, 49152),
    "seeded-1b": Sizes(16, 2048, 8192, 32, 8, 64, 128256),
    "tiny": Sizes(2, 192, 416, 6, 2, 32, 1000),
}
"""The first two are the sizes of SmolLM2-135M and of Llama 3.2 1B."""


class _Writer:
    def __init__(self, sizes, accuracy_level):
        self.sizes, self.accuracy_level = sizes, accuracy_level
        self.nodes, self.constants, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind, *inputs, outputs=None, **attributes):
        """In `outputs`, None asks for a new name."""
        name = f"{kind}_{len(self.nodes)}"
        names = [f"{name}:{n}" if y is None else y for n, y in enumerate(outputs or [None])]
        self.nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
        return names if outputs else names[0]

    def product(self, x, depth, columns, gain=1.0, **naming):
        blocks = depth // _BLOCK
        words = self.random.integers(0, 1 << 64, (columns, blocks, 2), np.uint64)
        # As in real files, a scale has either sign and the bits of a bfloat16.
        scales = (
            self.random.standard_normal((columns, blocks), np.float32) * gain / depth**0.5 / 4.6
        )
        scales = (scales.view(np.uint32) & 0xFFFF0000).view(np.float32)
        form = {"K": depth, "N": columns, "bits": 4, "block_size": _BLOCK, "domain": _MICROSOFT}
        inputs = x, self.constant(words.view(np.uint8)), self.constant(scales)
        return self.node(
            "MatMulNBits", *inputs, accuracy_level=self.accuracy_level, **form, **naming
        )

    def gains(self):
        return self.constant(self.random.uniform(0.5, 1.5, self.sizes.width).astype(np.float32))

    def norm_of_sum(self, skip, x):
        """The norm, and the sum."""
        form = {"outputs": [None, "", "", None], "epsilon": 1e-5, "domain": _MICROSOFT}
        return self.node("SkipSimplifiedLayerNormalization", skip, x, self.gains(), **form)[::3]

    def lengths(self):
        one, axes = self.constant(np.array(1)), self.constant(np.array([1]))
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", axes, keepdims=0), axes)
        total = self.node("Gather", self.node("Shape", "attention_mask"), one)
        return [self.node("Cast", x, to=TensorProto.INT32) for x in (last, total)]

    def decoder(self):
        layers, width, inner, heads, key_heads, head, vocabulary = self.sizes
        angles = np.outer(np.arange(_POSITIONS), 1e5 ** (-np.arange(0, head, 2) / head))
        rotation = [self.constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
        table = self.constant(self.random.standard_normal((vocabulary, width), np.float32))
        lengths, total = self.lengths(), self.node("Gather", table, "input_ids")
        x = self.node("SimplifiedLayerNormalization", total, self.gains(), epsilon=1e-5)
        for n in range(layers):
            packed = self.product(x, width, (heads + 2 * key_heads) * head)
            x, *_ = self.node(
                "GroupQueryAttention",
                *(packed, "", "", *_cache("past_key_values", n), *lengths, *rotation),
                outputs=[None, *_cache("present", n)],
                num_heads=heads,
                kv_num_heads=key_heads,
                do_rotary=1,
                domain=_MICROSOFT,
            )
            x, total = self.norm_of_sum(total, self.product(x, heads * head, width, 0.3))
            gate, up = (self.product(x, width, inner) for _ in range(2))
            x = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            x, total = self.norm_of_sum(total, self.product(x, inner, width, 0.3))
        self.product(x, width, vocabulary, outputs=["logits"])


def _cache(stem, layer):
    return [f"{stem}.{layer}.{part}" for part in ("key", "value")]


def write_decoder(folder, sizes, accuracy_level=4):
    """Writes `model.onnx`. With `accuracy_level` 0, the same weights have products in float."""
    writer, describe = _Writer(sizes, accuracy_level), helper.make_tensor_value_info
    writer.decoder()

    def caches(stem, length):
        names = [name for n in range(sizes.layers) for name in _cache(stem, n)]
        shape = ["batch_size", sizes.key_heads, length, sizes.head]
        return [describe(name, TensorProto.FLOAT, shape) for name in names]

    tokens = ["batch_size", "sequence_length"]
    inputs = [
        describe("input_ids", TensorProto.INT64, tokens),
        describe("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        *caches("past_key_values", "past_sequence_length"),
    ]
    logits = describe("logits", TensorProto.FLOAT, [*tokens, sizes.vocabulary])
    outputs = [logits, *caches("present", "total_sequence_length")]
    graph = helper.make_graph(writer.nodes, "decoder", inputs, outputs, writer.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
