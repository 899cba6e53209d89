"""Small layers whose sizes fill no tile, as functions of the operator library with their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.graph import constant, emit
from edgefuse.graph import primitives as P
from edgefuse.importers.onnx.microsoft.packed import matmul_n_bits
from edgefuse.operators import selection
from tests.graphs import noise


def weights(*shape, dtype=np.float32):
    data = noise(*shape, dtype=dtype, seed=1)
    return constant(data / np.sqrt(data[0].size, dtype=dtype) if dtype == np.float32 else data)


def conv(x, outputs, size, *, groups=1, dtype=np.float32, **options):
    w = weights(outputs, *[size] * (x.ndim - 2), int(x.shape[-1]) // groups, dtype=dtype)
    return ops.conv(x, w, padding="same", groups=groups, **options)


def layer(x, outputs, size, **options):
    return ops.relu(conv(x, outputs, size, **options) + weights(outputs))


def residual(x):
    y = layer(x, 32, 1)
    return layer(y, 32, 3) + y


def separable(x, channels=24, stride=1):
    y = layer(layer(x, channels, 1), channels, 3, groups=channels, stride=[stride] * 2)
    return layer(y, 20, 1)


def quantized_separable(x):
    y = conv(x, 16, 3, groups=16, dtype=np.uint8, x_zero=7, w_zero=131)
    y = ops.cast(ops.clip(y // 300 + 100, 0, 255), x.dtype)
    return conv(y, 12, 1, dtype=np.uint8, x_zero=100, w_zero=120)


def shifted_separable(x):
    """The second filter has one tap that ever meets the image, and it starts in the padding."""
    y = layer(x, 8, 3, groups=8) + x
    return ops.conv(y, weights(12, 2, 1, 8), dilation=[6, 1], padding=[(1, 5), (0, 0)])


def scores(q, k):
    return ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))) * 0.25


def attention(q, k, v, mask):
    hidden = ops.cast(mask > 0.5, F32) * np.finfo(np.float32).min
    return ops.matmul(ops.softmax(scores(q, k) + hidden), v)


def self_attention(x, mask):
    heads = ops.reshape(ops.matmul(x, weights(16, 96)), (*x.shape[:2], 3, 2, 16))
    return attention(*ops.unstack(ops.transpose(heads, (2, 0, 3, 1, 4)), 0), mask)


def in_memory(x):
    """A bounded result of a kernel: in half precision, a tensor of halves."""
    return ops.pool("max", ops.unary("tanh", x) * 2, [1] * (x.ndim - 2))


def decoder_attention(q, k, v, behind=None, **options):
    """Causal, over a cache of `(tokens, batch, heads, size)` whose last tokens are the queries'."""
    q, k, v = (ops.transpose(in_memory(x), (1, 2, 0, 3)) for x in (q, k, v))
    sight = ops.Sight(k.shape[2] - q.shape[2], behind, 0)
    return ops.attention(q, k, v, sight=sight, zero_if_blind=True, **options).y


def padded_attention(q, k, v, lengths):
    """A cache of a fixed length, with a softmax that is capped and has sinks."""
    lengths = ops.cast(lengths, I32)
    sight = ops.Sight(lengths - q.shape[2], None, 0, lengths)
    options = {"softcap": 3.0, "sinks": weights(int(q.shape[1])), "zero_if_blind": True}
    return ops.attention(q, k, v, sight=sight, **options).y


def heads_of(queries, keys, heads, shared, depth, columns):
    """For `decoder_attention`."""
    shapes = [(queries, heads * shared, depth), (keys, heads, depth), (keys, heads, columns)]
    return [noise(tokens, 1, *rest, seed=n) for n, (tokens, *rest) in enumerate(shapes)]


def dequantized(*shape):
    return ops.dequantize(weights(*shape, dtype=np.int8), 0.001, 3)


def four_bit_product(x, columns):
    depth = int(x.shape[-1])
    packed, scales = (
        weights(columns, depth // 32, 16, dtype=np.uint8),
        weights(columns, depth // 32),
    )
    return matmul_n_bits(x, packed, scales, None, None, None, K=depth, N=columns, block_size=32)


def block_product(x, columns=44, *, bits=4, block=32, zeros="middle", rounds_input=True, seed=0):
    random, count = np.random.default_rng(seed), -(-int(x.shape[-1]) // block)
    codes = random.integers(0, 256, (columns, count * block * bits // 8), np.uint8)
    scales = random.standard_normal((columns, count), np.float32) / (5 << bits)
    points = {
        "middle": np.full(scales.shape, 1 << bits - 1, np.uint8),
        "codes": random.integers(0, 1 << bits, scales.shape, np.uint8),
        "floats": random.uniform(0, 1 << bits, scales.shape).astype(np.float32),
    }[zeros]
    if zeros == "middle":
        scales = scales.astype(np.float16).astype(np.float32)
    w = ops.BlockWeights(*map(constant, (codes, scales, points)), bits, block)
    return ops.block_matmul(x, w, rounds_input=rounds_input)


def gated_layer(x, rounds_input=False):
    """Rounding makes a last bit of the norm count, so exact comparisons go without it."""
    normed = ops.normalize(x, [x.ndim - 1], 1e-5) * (weights(int(x.shape[-1])) + 1)
    gate, up = (block_product(normed, 160, rounds_input=rounds_input, seed=n) for n in (1, 2))
    y = gate * ops.unary("sigmoid", gate) * up
    return x + block_product(y, int(x.shape[-1]), rounds_input=rounds_input)


def transposed_rows(q, k):
    """Reads the scores at two places, so they cannot stay in one group's local memory."""
    s = scores(q, k)
    return ops.transpose(ops.softmax(s), (0, 1, 3, 2)) + s


def integers(*shape, dtype=np.int8):
    return noise(*shape, dtype=dtype)


def normed(x, *, center=True, columns=36):
    y = ops.normalize(x, [-1], 1e-5, center=center) * constant(noise(x.shape[-1], seed=1) + 1)
    y = y + constant(noise(x.shape[-1], seed=2)) if center else y
    return ops.matmul(y, weights(x.shape[-1], columns))


PRODUCTS = {
    "layer norm first": (lambda x: normed(in_memory(x)), [noise(2, 11, 136) + 0.5]),
    "RMS norm first": (partial(normed, center=False, columns=19), [noise(21, 70)]),
    "residual": (residual, [noise(2, 5, 7, 8)]),
    "stem": (
        lambda x: layer(ops.channels_last(x), 17, 3, stride=[2, 2]),
        [noise(1, 3, 13, 11)],
    ),
    "grouped": (lambda x: layer(x, 36, 2, groups=2, dilation=[3]), [noise(3, 19, 10)]),
    "batched": (ops.matmul, [noise(3, 18, 21), noise(3, 21, 20)]),
    "gemv": (lambda x: ops.matmul(x, weights(300, 11)), [noise(1, 300)]),
    "small weights": (lambda x: ops.matmul(x, dequantized(130, 128)), [noise(1, 130)]),
    "small weights by row": (
        lambda x: ops.matmul(x, ops.transpose(dequantized(65, 256), (1, 0))),
        [noise(2, 256)],
    ),
    "four bits": (lambda x: four_bit_product(x, 132), [noise(1, 256)]),
    "four bits, many rows": (lambda x: four_bit_product(x, 132), [noise(9, 256)]),
    "int8": (lambda x: conv(x, 24, 3, dtype=np.int8, x_zero=37), [integers(1, 5, 7, 16)]),
    "int8 pointwise": (
        lambda x: conv(x, 32, 1, dtype=np.int8, x_zero=-128),
        [integers(1, 6, 6, 192)],
    ),
    "uint8": (
        lambda x: conv(x, 18, 3, dtype=np.uint8, x_zero=3, w_zero=201),
        [integers(1, 6, 5, 5, dtype=np.uint8)],
    ),
    "int8 by int8": (
        lambda a, b: ops.matmul(a, b, b_zero=9),
        [integers(2, 17, 70), integers(2, 70, 16, dtype=np.uint8)],
    ),
    "int16": (
        lambda x: ops.matmul(x, weights(40, 20, dtype=np.int8), a_zero=5, b_zero=-2),
        [integers(19, 40, dtype=np.int16)],
    ),
    "separable": (separable, [noise(1, 7, 5, 8)]),
    "quantized separable": (quantized_separable, [integers(1, 5, 6, 16, dtype=np.uint8)]),
}
WARPGROUPS = {
    "halves": (lambda x: ops.matmul(in_memory(x), weights(520, 150)), [noise(1, 45, 520)]),
    "normed halves": (lambda x: normed(in_memory(x), columns=72), [noise(2, 19, 328) + 0.5]),
    "padded halves": (lambda x: layer(in_memory(x), 40, 3, stride=[2, 1]), [noise(2, 7, 5, 24)]),
    "grouped halves": (lambda x: layer(in_memory(x), 70, 1, groups=2), [noise(1, 27, 48)]),
    "bordered": (lambda x: layer(ops.channels_last(x), 24, 3), [noise(1, 20, 50)]),
    "bytes": (lambda x: conv(x, 68, 1, dtype=np.int8, x_zero=-9), [integers(1, 5, 7, 176)]),
}
"""Products whose operands can be copied as they are, which warpgroups need."""


def suppressed(corners, scores):
    boxes = ops.concat([corners, corners + 3], 2)
    eligible = selection.candidates(scores, scores > -1)
    return selection.suppress(boxes, eligible, constant(0.2, F32), 12)


def excited(x, size=3, **options):
    y = layer(x, int(x.shape[-1]), size, groups=int(x.shape[-1]), **options)
    return y * layer(ops.mean(y, range(1, x.ndim - 1)), int(x.shape[-1]), 1)


def pooled_bytes(x):
    y = conv(x, 20, 3, groups=20, dtype=np.int8, x_zero=7)
    return ops.reduce(
        "add", ops.cast(ops.cast(ops.clip(y // 300, -128, 127), x.dtype), I32), [1, 2]
    )


def peak_and_sum(x):
    y = ops.channels_first(ops.pool("max", x, [3], stride=[2], padding="same"))
    return ops.reduce("min", y, [2]) + ops.reduce("add", y * y, [2])


MASK = noise(17_001) > 1
OTHERS = {
    "running sums": (
        lambda x: ops.scan("add", x, 0, exclusive=True, reverse=True) + x,
        [noise(300, 2, dtype=np.int32)],
    ),
    "running maxima": (
        lambda x: ops.scan("max", x, 1),
        [noise(2, 129) + np.arange(129, dtype="f") / 9],
    ),
    "group norm": (lambda x: ops.normalize(x, [1, 3], 1e-5), [noise(1, 700, 2, 3)]),
    "depthwise": (lambda x: layer(x, 24, 3, groups=8), [noise(2, 5, 7, 8)]),
    "wide depthwise": (lambda x: layer(x, 6, 9, groups=6, stride=[2]), [noise(1, 23, 6)]),
    "excited": (excited, [noise(2, 13, 11, 20)]),
    "excited with a stride": (partial(excited, size=5, stride=[2, 2]), [noise(1, 5, 3, 7)]),
    "pooled bytes": (pooled_bytes, [noise(2, 7, 7, 20, dtype=np.int8)]),
    "peak and sum": (peak_and_sum, [noise(3, 37, 6)]),
    "pool": (
        lambda x: ops.pool("max", x, [3, 3], stride=[2, 2], padding="same"),
        [noise(1, 7, 9, 12) - 3],
    ),
    "shifted separable": (shifted_separable, [noise(1, 4, 5, 8)]),
    "softmax": (ops.softmax, [noise(3, 1001)]),
    "norm": (lambda x: ops.normalize(x + 300, [-1], 1e-5), [noise(5, 72)]),
    "long softmax": (ops.softmax, [noise(1, 17_001)]),
    "instance norm": (lambda x: ops.normalize(x, [1, 2], 1e-5), [noise(1, 50, 41, 9)]),
    "global pool": (lambda x: ops.mean(x, [1, 2]), [noise(2, 7, 7, 20)]),
    "suppression": (suppressed, [noise(1, 600, 2), noise(1, 2, 600)]),
    "compaction": (lambda x: emit(P.Compact(), [x], [int(MASK.sum())], I32), [MASK]),
    "arg-max": (lambda x: ops.arg_extreme("max", x, 0), [integers(90, 3)]),
    "scores": (lambda q, k: ops.softmax(scores(q, k)), [noise(1, 2, 5, 8), noise(1, 2, 72, 8)]),
    "scores read twice": (transposed_rows, [noise(1, 2, 6, 4), noise(1, 2, 6, 4, seed=2)]),
}
ATTENTIONS = {
    "attention": (
        attention,
        [noise(2, 2, 9, 8), noise(2, 2, 13, 8), noise(2, 2, 13, 12), noise(2, 1, 1, 13)],
    ),
    "self-attention": (self_attention, [noise(1, 12, 16), noise(1, 1, 1, 12)]),
    "unmasked attention": (
        lambda *qkv: ops.attention(*map(in_memory, qkv)).y,
        [noise(1, 1, count, 24, seed=n) for n, count in enumerate((18, 70, 70))],
    ),
    "windowed attention": (partial(decoder_attention, behind=37), heads_of(6, 75, 1, 3, 16, 16)),
    "odd heads": (decoder_attention, heads_of(7, 5, 2, 1, 5, 19)),
    "one query": (decoder_attention, heads_of(1, 21, 2, 2, 16, 8)),
    "long cache": (decoder_attention, heads_of(2, 390, 1, 2, 8, 6)),
    "padded cache": (
        padded_attention,
        [noise(2, 2, 1, 8), noise(2, 1, 400, 8), noise(2, 1, 400, 4), np.int16([0, 150])],
    ),
}
CASES = PRODUCTS | OTHERS | ATTENTIONS


@dataclass(frozen=True)
class Resized:
    """A function whose inputs have named axes, with sizes for those in the order of the names."""

    function: Callable
    shapes: list
    small: list
    """The first is typical."""
    large: list = ()
    """Those that reach the kernels for other sizes than the typical ones."""
    dtype: type = np.float32

    def feeds(self, sizes):
        names = sorted({n for shape in self.shapes for n in shape if isinstance(n, str)})
        known = dict(zip(names, np.atleast_1d(sizes).tolist(), strict=True))
        return [
            noise(*(known.get(n, n) for n in shape), dtype=self.dtype, seed=seed)
            for seed, shape in enumerate(self.shapes)
        ]


def with_ties(x):
    whole = ops.cast(ops.cast(x * 9, I32), F32)
    return ops.where(x > 2, constant(np.nan, F32), whole)


def top(x, count=20):
    return ops.argsort(with_ties(x), 1, descending=True, count=E.smaller(count, x.shape[1]))


IMAGES = [(2, 5, 6), (0, 3, 3), (2, 0, 3), (1, 1, 1), (1, 2, 9)]
ROWS = [(5, 9), (0, 3), (3, 0), (1, 1), (2, 70)]
HEADS = [(9, 5), (0, 3), (3, 0), (1, 1), (65, 1), (130, 4)]
RESIZED = {
    "residual": Resized(residual, [("batch", "h", "w", 8)], IMAGES),
    "separable": Resized(separable, [("batch", "h", "w", 8)], IMAGES),
    "uint8": Resized(PRODUCTS["uint8"][0], [("batch", "h", "w", 5)], IMAGES, dtype=np.uint8),
    "padded": Resized(
        lambda x: ops.conv(x, weights(20, 3, 3, 4), padding=[(2, 2), (2, 2)]),
        [("batch", "h", "w", 4)],
        IMAGES,
    ),
    "pool": Resized(OTHERS["pool"][0], [("batch", "h", "w", 12)], IMAGES),
    "classifier": Resized(
        lambda x: ops.matmul(x, weights(200, 42)), [("batch", 200)], [9, 0, 1], [64, 5000]
    ),
    "tokens": Resized(
        lambda x: ops.matmul(x, weights(768, 520)), [("length", 768)], [5, 0, 1], [3, 64, 4200]
    ),
    "normed tokens": Resized(
        lambda x: normed(in_memory(x)), [(1, "length", 72)], [9, 0, 1], [4200]
    ),
    "four bits": Resized(lambda x: four_bit_product(x, 132), [("length", 256)], [9, 0, 1], [4200]),
    "batched": Resized(
        ops.matmul,
        [("batch", "m", "k"), ("batch", "k", "n")],
        [(2, 21, 18, 20), (2, 0, 3, 5), (1, 1, 1, 1), (1, 5, 0, 2), (1, 5, 2, 0), (3, 70, 2, 3)],
        [(1, 100_001, 2, 3), (1, 70, 4200, 65)],
    ),
    "softmax": Resized(ops.softmax, [("count", "length")], ROWS, [(2, 17_001), (3000, 5)]),
    "instance norm": Resized(
        lambda x: ops.normalize(x, [1], 1e-5), [("batch", "length", 8)], ROWS, [(1, 9001)]
    ),
    "sum": Resized(lambda x: ops.reduce("add", x, [1]), [("count", "length")], ROWS, [(1, 70_001)]),
    "running sum": Resized(
        lambda x: ops.scan("add", x, 1), [("count", "length")], [*ROWS, (1, 2049)], [(3, 70_001)]
    ),
    "sort": Resized(
        lambda x: ops.argsort(with_ties(x), 1, descending=False),
        [("count", "length")],
        [*ROWS, (2, 129), (1, 300)],
        [(2, 2049), (1, 40_000)],
    ),
    "top": Resized(top, [("count", "length")], [*ROWS, (2, 270)], [(2, 2049), (1, 100_000)]),
    "suppression": Resized(
        suppressed, [(1, "length", 2), (1, "count", "length")], ROWS, [(2, 3000)]
    ),
    "attention": Resized(
        attention,
        [(1, 2, "queries", 8), (1, 2, "keys", 8), (1, 2, "keys", 12), (1, 1, 1, "keys")],
        HEADS,
        [(256, 70), (257, 70), (5001, 1), (300, 4200)],
    ),
    "decoder attention": Resized(
        decoder_attention,
        [("queries", "batch", 6, 16), ("keys", "batch", 2, 16), ("keys", "batch", 2, 16)],
        [(1, 9, 9), (0, 3, 3), (1, 0, 2), (1, 3, 0), (2, 1, 1), (1, 30, 4), (1, 385, 1)],
        [(1, 384, 1), (3, 5000, 3), (1, 1500, 1500), (40, 70, 5)],
    ),
    "scores": Resized(
        OTHERS["scores"][0], [(1, 2, "queries", 8), (1, 2, "keys", 8)], HEADS, [(1000, 33)]
    ),
}
RESIZED_PRODUCTS = (
    "residual",
    "uint8",
    "padded",
    "classifier",
    "four bits",
    "batched",
    "attention",
    "decoder attention",
)


def _blocks(depth=160, dtype=np.float32, **form):
    shapes = [("length", depth)]
    return Resized(
        partial(block_product, **form), shapes, [2, 0, 17], [1, 70, 4_000_000 // depth], dtype
    )


BLOCKS = {
    "int4": _blocks(),
    "zero points": _blocks(zeros="codes", block=64, columns=21),
    "bytes": _blocks(256, bits=8, zeros="codes", block=128),
    "two bits": _blocks(90, bits=2),
    "short blocks": _blocks(144, block=48),
    "long rows": _blocks(4800, columns=8),
    "floats": _blocks(rounds_input=False, zeros="floats"),
    "float bytes": _blocks(48, rounds_input=False, bits=8, block=16, columns=3),
    "float two bits": _blocks(rounds_input=False, bits=2, zeros="codes"),
    "int8 input": _blocks(dtype=np.int8, rounds_input=False),
    "gated": Resized(gated_layer, [("batch", "length", 96)], [(2, 3), (0, 2), (1, 2)], [(3, 7000)]),
}
"""Products with block-quantized weights."""
