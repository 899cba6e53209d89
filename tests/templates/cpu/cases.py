"""Small workloads that between them reach every CPU template and every form of operand."""

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I8, U8
from edgefuse.graph import constant
from tests.graphs import noise


def conv(x, outputs, size, *, groups=1, **options):
    w = noise(outputs, size, size, x.shape[-1] // groups)
    y = ops.conv(x, constant(w / np.sqrt(w[0].size, dtype=np.float32)), groups=groups, **options)
    return y + constant(noise(outputs))


def line(x, outputs, size, *, groups=1, **options):
    w = noise(outputs, size, x.shape[-1] // groups)
    return ops.conv(
        ops.leaky_relu(x, 0.1), constant(w / w[0].size ** 0.5), groups=groups, **options
    )


def block(x, wide, outputs, size=3, **options):
    x = ops.clip(conv(x, wide, 1), 0, 6)
    x = ops.clip(conv(x, wide, size, groups=wide, padding="same", **options), 0, 6)
    return conv(x, outputs, 1)


def quantized(x, outputs, size, *, groups=1, w_zero=0, relu=True, double=True, **options):
    w = noise(outputs, size, size, x.shape[-1] // groups, dtype=x.dtype.numpy)
    zero = int(x.dtype.lowest) + (0 if relu else 131)
    y = ops.conv(x, constant(w), groups=groups, x_zero=37, w_zero=w_zero, padding="same", **options)
    random = np.random.default_rng(outputs)
    multiplier = random.integers(1 << 30, 1 << 31, outputs).astype(np.int32)
    shift = (random.integers(37, 40, outputs) + w[0].size.bit_length() // 2).astype(np.int32)
    y = ops.rescale(y + constant(noise(outputs, dtype=np.int32)), multiplier, shift, double=double)
    return ops.saturate(y + zero, x.dtype)


def quantized_block(x, wide, outputs, size=3, w_zero=0, **options):
    x = quantized(x, wide, 1, w_zero=w_zero)
    x = quantized(x, wide, size, groups=wide, w_zero=w_zero, **options)
    return quantized(x, outputs, 1, w_zero=w_zero, relu=False)


def attend(q, k, v, mask):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1))) * 0.3 + mask, -1), v)


def dequantized_matmul(x):
    w = ops.cast(constant(noise(403, x.shape[-1], dtype=np.int8)), F32) * constant(noise(403, 1))
    return ops.matmul(x, ops.transpose(w, (1, 0)))


def dequantized_columns(x):
    integers = constant(noise(x.shape[-1], 432, dtype=np.uint8))
    return ops.matmul(x, ops.dequantize(integers, constant(noise(432)), 119))


def dequantized_blocks(x):
    blocks = (403, x.shape[-1] // 32)
    w = ops.cast(constant(noise(*blocks, 32, dtype=np.int8)), F32) * constant(noise(*blocks, 1))
    return ops.matmul(x, ops.transpose(ops.reshape(w, (403, -1))))


def looked_up(x):
    return ops.table(x, noise(256, dtype=np.int8))


def image(height, width, channels, dtype=F32, batch=1):
    return noise(batch, height, width, channels, dtype=dtype.numpy)


def sequence(tokens):
    return [*(noise(3, tokens, 20, seed=n) for n in range(3)), noise(tokens)]


# Each has the kernel that it is meant to reach, its function and its inputs.
FLOAT = [
    ("conv_depthwise_conv", lambda x: block(x, 40, 21) + x, [image(29, 15, 21)]),
    (
        "conv_depthwise_conv",
        lambda x: block(x, 24, 8, 5, stride=(2, 2)),
        [image(9, 11, 5, batch=2)],
    ),
    (
        "conv",
        lambda x: conv(ops.channels_last(x), 19, 3, stride=(2, 2), padding="same"),
        [noise(1, 3, 9, 37)],
    ),
    ("conv", lambda x: conv(x, 6, 3, groups=2, dilation=(2, 1), padding="same"), [image(5, 7, 10)]),
    (
        "pool",
        lambda x: ops.pool("max", x, (3, 2), stride=(2, 3), padding="same"),
        [image(8, 11, 17)],
    ),
    ("conv", lambda x: ops.unary("sigmoid", conv(x, 2, 5, padding="same")), [image(6, 13, 15)]),
    ("conv", lambda x: line(x, 21, 5, dilation=(3,), padding="same"), [noise(2, 45, 15)]),
    ("winograd", lambda x: line(x, 70, 11, dilation=(3,), padding="same"), [noise(2, 145, 35)]),
    ("conv", lambda x: line(x, 70, 3, groups=2, stride=(2,)), [noise(1, 40, 512)]),
    ("winograd", lambda x: conv(x, 70, 3, padding="same"), [image(15, 14, 65, batch=4)]),
    ("matmul", lambda x: ops.matmul(x, constant(noise(52, 75))), [noise(23, 52)]),
    ("matmul", dequantized_matmul, [noise(9, 333)]),
    ("matmul", dequantized_columns, [noise(1, 333)]),
    ("matmul", lambda x: ops.matmul(x, ops.transpose(x, (1, 0))), [noise(19, 37)]),
    ("dots", dequantized_matmul, [noise(2, 333)]),
    ("attention_ranges+attention", attend, sequence(21)),
]
INTEGER = [
    ("conv", lambda x: looked_up(quantized(x, 37, 1, relu=False)), [image(9, 9, 5, I8)]),
    ("conv_depthwise_conv", lambda x: quantized_block(x, 40, 21), [image(29, 15, 10, I8)]),
    (
        "conv_depthwise_conv",
        lambda x: quantized_block(x, 20, 5, 3, 141, stride=(2, 2)),
        [image(17, 9, 7, U8)],
    ),
    (
        "depthwise",
        lambda x: quantized(x, 18, 5, groups=18, dilation=(2, 2)),
        [image(12, 9, 18, I8)],
    ),
    ("conv", lambda x: quantized(x, 17, 3, w_zero=100, stride=(2, 2)), [image(7, 19, 3, U8)]),
    ("conv", lambda x: quantized(x, 33, 1, relu=False, double=False), [image(3, 5, 230, I8)]),
    ("conv", lambda x: quantized(x, 19, 3, w_zero=30), [image(3, 4, 5, U8)]),
    ("conv", lambda x: quantized(x, 35, 1, w_zero=220), [image(1, 1, 77, U8)]),
    (
        "matmul",
        lambda x: ops.matmul(x, constant(noise(37, 9, dtype=np.int8))),
        [noise(5, 37, dtype=np.int16)],
    ),
]


def together(cases):
    """The cases as one function and its inputs, so that they are compiled in one go."""

    def function(*values):
        rest = iter(values)
        return [build(*[next(rest) for _ in arrays]) for _, build, arrays in cases]

    return function, [x for _, _, arrays in cases for x in arrays]
