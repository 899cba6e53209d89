"""Small layers whose sizes fill no tile, as functions of the operator library with their inputs."""

import numpy as np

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


def dequantized(*shape):
    return ops.dequantize(weights(*shape, dtype=np.int8), 0.001, 3)


def four_bit_product(x, columns):
    depth = int(x.shape[-1])
    packed, scales = (
        weights(columns, depth // 32, 16, dtype=np.uint8),
        weights(columns, depth // 32),
    )
    return matmul_n_bits(x, packed, scales, None, None, None, K=depth, N=columns, block_size=32)


def transposed_rows(q, k):
    """Reads the scores at two places, so they cannot stay in one group's local memory."""
    s = scores(q, k)
    return ops.transpose(ops.softmax(s), (0, 1, 3, 2)) + s


def integers(*shape, dtype=np.int8):
    return noise(*shape, dtype=dtype)


PRODUCTS = {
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


def suppressed(corners, scores):
    boxes = ops.concat([corners, corners + 3], 2)
    eligible = selection.candidates(scores, scores > -1)
    return selection.suppress(boxes, eligible, constant(0.2, F32), 12)


MASK = noise(17_001) > 1
OTHERS = {
    "depthwise": (lambda x: layer(x, 24, 3, groups=8), [noise(2, 5, 7, 8)]),
    "wide depthwise": (lambda x: layer(x, 6, 9, groups=6, stride=[2]), [noise(1, 23, 6)]),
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
    "attention": (
        attention,
        [noise(2, 2, 9, 8), noise(2, 2, 13, 8), noise(2, 2, 13, 12), noise(2, 1, 1, 13)],
    ),
    "self-attention": (self_attention, [noise(1, 12, 16), noise(1, 1, 1, 12)]),
    "scores": (lambda q, k: ops.softmax(scores(q, k)), [noise(1, 2, 5, 8), noise(1, 2, 72, 8)]),
    "scores read twice": (transposed_rows, [noise(1, 2, 6, 4), noise(1, 2, 6, 4, seed=2)]),
}
CASES = PRODUCTS | OTHERS
RESIZED = {
    "residual": (residual, lambda n: [noise(2, n, n + 1, 8)]),
    "separable": (separable, lambda n: [noise(1, n + 2, n, 8)]),
    "int8": (PRODUCTS["uint8"][0], lambda n: [integers(n, 3, 2, 5, dtype=np.uint8)]),
    "batched": (ops.matmul, lambda n: [noise(n, 3, n + 1), noise(n, n + 1, n + 2)]),
    "softmax": (ops.softmax, lambda n: [noise(n, 3 * n)]),
    "sort": (
        lambda x: ops.argsort(x, 1, descending=True),
        lambda n: [np.where(noise(2, 67 * n) > 2, np.nan, np.rint(noise(2, 67 * n, seed=1) * 9))],
    ),
    "attention": (self_attention, lambda n: [noise(1, n, 16), noise(1, 1, 1, n) * (n > 9)]),
}
"""Functions, with their inputs at any size."""
