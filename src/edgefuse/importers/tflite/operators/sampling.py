"""Random numbers. The generators are counter-based, so each element is computed on its own."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, U32, U64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, constant
from edgefuse.importers.expectations import exactly, shape_as, size_in
from edgefuse.importers.tflite.operators.selection import reinterpret
from edgefuse.importers.tflite.registry import FLOAT, Options, operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node

_SEEDS = Options("RandomOptions", 114, "seed:i64 seed2:i64")
_NOTE = "LiteRT's stream for the same seeds; with none, the node's name seeds it"
_THREEFRY = 2


def _halves(x: Expr) -> tuple[Expr, Expr]:
    return x.cast(U32), (x >> 32).cast(U32)


def _philox(key: Expr, counter: Expr, stream: Expr) -> Sequence[Expr]:
    """Philox4x32 with ten rounds (Salmon et al., 2011), from three uint64 to four uint32."""
    (k0, k1), (a, b), (c, d) = _halves(key), _halves(counter), _halves(stream)
    for _ in range(10):
        a_low, a_high = _halves(a.cast(U64) * 0xD2511F53)
        c_low, c_high = _halves(c.cast(U64) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ k0, c_low, a_high ^ d ^ k1, a_low
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return a, b, c, d


def _threefry(key: Expr, counter: Expr) -> Sequence[Expr]:
    """Threefry2x32 with twenty rounds, from the same paper."""
    (k0, k1), (a, b) = _halves(key), _halves(counter)
    keys = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    a, b = a + k0, b + k1
    for n in range(1, 6):
        for turn in (13, 15, 26, 6) if n % 2 else (17, 29, 16, 24):
            a += b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + keys[n % 3], b + keys[(n + 1) % 3] + n
    return a, b


def _words(count: Dim, key: Value, counter: Value, stream: Value | None) -> tuple[Value, Dim]:
    """`count` uint32 from Philox, or from Threefry if there is no `stream`; and the blocks used."""
    width = 2 if stream is None else 4

    def word(n: Expr, key: Expr, counter: Expr, *stream: Expr) -> Expr:
        counter += n >> (width // 2)
        result, *others = _philox(key, counter, *stream) if stream else _threefry(key, counter)
        for lane, other in enumerate(others, 1):
            result = E.select((n & (width - 1)).eq(lane), other, result)
        return result

    streams = [] if stream is None else [stream]
    return apply(word, ops.iota([count], 0, U64), key, counter, *streams), E.ceil_div(count, width)


def _draw(node: Node, count: Dim, blocks: Dim | None = None) -> Value:
    """The node's next `count` words. Its counter moves past them, or by `blocks`."""
    position = node.tracer.contents.subgraphs.index(node.graph)
    name = f"counter of {position}/{node.operation.name}"
    # LiteRT keeps only 32 bits of each seed.
    seeds = np.array([node.options.seed, node.options.seed2]).astype(np.int32)
    key, stream = np.array(seeds if seeds.any() else (zlib.crc32(name.encode()), 0), np.int64)
    counter = ops.variable(name, np.zeros((), np.uint64))
    words, used = _words(
        count, constant(key.view("u8")), counter.value, constant(stream.view("u8"))
    )
    counter.value += used if blocks is None else blocks
    return words


def _uniform(words: Value) -> Value:
    return ops.cast(ops.cast(words & 0x7FFFFF, I32), F32) * 2.0**-23


@operator("RANDOM_UNIFORM", _SEEDS, note=_NOTE)
def uniform(node: Node, shape: Value) -> Value:
    sizes = ops.sizes_of(shape)
    return ops.reshape(_uniform(_draw(node, E.volume(sizes))), sizes)


@operator("RANDOM_STANDARD_NORMAL", _SEEDS, note=_NOTE)
def normal(node: Node, shape: Value) -> Value:
    """Box and Muller's method."""
    sizes = ops.sizes_of(shape)
    pairs = E.ceil_div(E.volume(sizes), 2)
    u, v = ops.unstack(ops.reshape(_uniform(_draw(node, 2 * pairs)), (pairs, 2)), 1)
    radius = ops.unary("sqrt", ops.unary("log", ops.maximum(u, 1e-7)) * -2)
    both = ops.stack([ops.unary(f, v * (2 * math.pi)) * radius for f in ("sin", "cos")], 1)
    flat = ops.reshape(both, [2 * pairs])
    return ops.reshape(ops.slice_axis(flat, 0, 0, E.volume(sizes)), sizes)


@operator("MULTINOMIAL", _SEEDS, types=FLOAT, note=f"{_NOTE}; sums are float32, not float64")
def multinomial(node: Node, logits: Value, samples: Value) -> Value:
    (batch, classes), count = shape_as(logits, "batch classes"), size_in(samples)
    words = _draw(node, batch * count * 2, batch * E.ceil_div(count, 4) * 2048)
    # Two words make 52 bits, of which float32 holds the first 24.
    high, low = ops.unstack(ops.reshape(words, (batch, count, 1, 2)), -1)
    shares = ops.cast(ops.cast((high & 0xFFFFF) << 4 | low >> 28, I32), F32) * 2.0**-24
    logits = ops.where(abs(logits) < math.inf, logits, -math.inf)
    weights = ops.unary("exp", logits - ops.reduce("max", logits, [1]))
    ends = ops.expand_dims(ops.scan("add", weights, 1), [1])
    passed = ends <= shares * ops.slice_axis(ends, 2, -1, None)
    chosen = ops.reduce("add", ops.cast(passed, I32), [2], keepdims=False)
    return ops.cast(ops.minimum(chosen, classes - 1), node.output.dtype)


@operator(
    "STABLEHLO_RNG_BIT_GENERATOR",
    stablehlo_options("RngBitGenerator", 19, "algorithm:i8"),
    types="uint64",
)
def random_bits(node: Node, state: Value) -> tuple[Value, Value]:
    if state.shape not in ((2,), (3,)):
        raise ModelError(f"its state must have two or three elements, not shape {state.shape}")
    key, counter, *rest = ops.unstack(state, 0)
    _, output = exactly(2, node.operation.outputs, "outputs")
    stream = None if node.options.algorithm == _THREEFRY else [*rest, key][0]
    per_element = output.dtype.itemsize // 4
    words, used = _words(E.volume(output.shape) * per_element, key, counter, stream)
    bits = reinterpret(ops.reshape(words, (-1, per_element)), output.dtype)
    return ops.stack([key, counter + used, *rest], 0), ops.reshape(bits, output.shape)
