"""The steps that random graphs are made of: each applies a few operators to earlier tensors.

A step runs while the graph is traced, and extents may be symbols. It never compares one, because
that would record a guard, and the graph would then hold for only some sizes.
"""

import random

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8
from edgefuse.errors import Error
from edgefuse.graph import constant

CHANNELS = (1, 2, 3, 4, 5, 8, 16, 17, 24, 35, 64)
STEPS = []


class UnfitError(Error):
    """The step does not apply to the tensors that it drew."""


def step(weight, *, rounds=False):
    """Registers a step. One that `rounds` gives floats whose last bits depend on the backend."""

    def register(function):
        function.rounds = rounds
        STEPS.extend([function] * weight)
        return function

    return register


def need(condition):
    if not condition:
        raise UnfitError


def is_fixed(*extents):
    return all(isinstance(n, int) for n in extents)


def is_within(extent, low, high):
    """Any symbol is, since the tests choose its values."""
    return not is_fixed(extent) or low <= extent < high


def shaped_like(x):
    return lambda y: E.same_shape(x.shape, y.shape)


class Draw(random.Random):
    """One step's choices."""

    def begin(self, pool, inexact):
        self.pool, self.inexact, self.used = pool, inexact, []
        return self

    def tensor(self, *dtypes, rank=0, exact=False, such=lambda _: True):
        """Mostly a recent tensor. Whatever is discontinuous must ask for an `exact` one."""
        fits = [
            x
            for x in self.pool
            if (not dtypes or x.dtype in dtypes)
            and x.ndim >= rank
            and not (exact and x in self.inexact)
            and such(x)
        ]
        need(fits)
        luck = self.random()
        self.used.append(fits[-1 if luck < 0.55 else int((luck - 0.55) / 0.45 * len(fits))])
        return self.used[-1]

    def partner(self, x, exact=False):
        """A tensor or constant of the same type that broadcasts with `x`."""

        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return y is not x and all(
                E.same(a, 1) or E.same(b, 1) or E.same(a, b) for a, b in pairs
            )

        if self.random() < 0.7 and any(
            y.dtype is x.dtype and not (exact and y in self.inexact) and fits(y) for y in self.pool
        ):
            return self.tensor(x.dtype, exact=exact, such=fits)
        kept = self.randrange(x.ndim + 1)
        return self.data([n if axis == kept else 1 for axis, n in enumerate(x.shape)], x.dtype)

    def data(self, shape, dtype=F32, scale=1.0, low=None, high=None):
        """A constant, which repeats along any axis that is a symbol."""
        if not is_fixed(*shape):
            fixed = [n if is_fixed(n) else 1 for n in shape]
            return ops.broadcast_to(self.data(fixed, dtype, scale, low, high), shape)
        rng = np.random.default_rng(self.getrandbits(32))
        if dtype.is_float:
            return constant(scale * rng.standard_normal(shape), dtype)
        low = max(dtype.lowest, -999) if low is None else low
        high = min(dtype.highest, 999) if high is None else high
        return constant(rng.integers(low, high + 1, shape).astype(dtype.numpy))

    def axis(self, x):
        return self.choice([x.ndim - 1, self.randrange(x.ndim)])

    def axes(self, x):
        return [self.axis(x) for _ in range(self.choice([1, 1, 2, 3]))]

    def image(self, *dtypes):
        """A channels-last tensor with one to three spatial axes."""
        x = self.tensor(*dtypes, rank=3, such=lambda x: x.ndim <= 5)
        return ops.channels_last(x) if self.random() < 0.2 else x

    def window(self, x):
        size, stride, dilation = (
            [self.choice(options)] * (x.ndim - 2)
            if self.random() < 0.7
            else self.choices(options, k=x.ndim - 2)
            for options in ((1, 1, 2, 3, 3, 3, 5), (1, 1, 1, 2, 2, 3), (1, 1, 1, 1, 2))
        )
        padding = "same"
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        if self.random() < 0.5 and set(dilation) == {1}:
            padding = [(self.randrange(k), self.randrange(k)) for k in size]
            parts = zip(x.shape[1:-1], padding, spans, strict=True)
            need(all((n if is_fixed(n) else 1) + sum(pair) >= span for n, pair, span in parts))
        return size, {"stride": stride, "dilation": dilation, "padding": padding}

    def indices(self, shape, extent):
        """Places on an axis, negative ones among them: constant, or computed from a tensor."""
        need(not E.same(extent, 0))
        places = self.data(shape, I32, low=0, high=999)
        if self.random() < 0.6:
            source = ops.cast(self.tensor(I8, U8, I32), I32)
            places = places + ops.reduce("add", source % 7, keepdims=False)
        return ops.cast(places % (2 * extent) - extent, self.choice([I32, I64]))


@step(3)
def weights(draw):
    """A constant, which later steps then fold."""
    x = draw.tensor(F32, I8, U8, I32)
    return draw.data(x.shape, x.dtype)


@step(5)
def activation(draw):
    functions = [ops.relu, ops.hard_swish, abs, lambda x: -x, lambda x: ops.clip(x, -1, 1)]
    functions += [lambda x: ops.leaky_relu(x, 0.1), lambda x: x / 3, lambda x: 0.5 - x]
    return draw.choice(functions)(draw.tensor(F32))


@step(3, rounds=True)
def transcendental(draw):
    x = draw.tensor(F32)
    functions = [ops.gelu, ops.softplus, ops.elu, lambda x: x * ops.unary("sigmoid", x)]
    functions += [lambda x: ops.unary("tanh", x), lambda x: ops.unary("log", abs(x) + 1)]
    return draw.choice(functions)(x)


@step(7)
def arithmetic(draw):
    x = draw.tensor(F32, F32, I32, I8, U8)
    a, b = draw.sample([x, draw.partner(x)], 2)
    op = draw.choice(["add", "add", "sub", "mul", "min", "max", "div"])
    if x.dtype is F32 and op in ("mul", "div"):
        b = ops.clip(b, -1, 1) if op == "mul" else abs(b) + 1
    return ops.binary(op, a, b)


@step(2)
def choose(draw):
    x = draw.tensor(F32, I32, I8, exact=True)
    condition = x < draw.partner(x, exact=True)
    if draw.random() < 0.3:
        return condition
    y = draw.tensor(such=lambda y: shaped_like(condition)(y) or y is x)
    return ops.where(condition, y, draw.data((), y.dtype))


@step(2)
def to_float(draw):
    x = draw.tensor(I8, U8, I32, BOOL)
    return ops.dequantize(x % 251 if x.dtype is I32 else x, 0.01, draw.randrange(100))


@step(2)
def to_integer(draw):
    x, ties = draw.tensor(F32, exact=True), draw.choice(["even", "away"])
    return ops.quantize(x / 0.03, draw.randrange(100), draw.choice([I8, U8]), ties=ties)


@step(1)
def through_narrow(draw):
    x = ops.cast(ops.clip(draw.tensor(F32, exact=True), -99, 99), draw.choice([F16, BF16]))
    return ops.cast(ops.transpose(x + 1), F32)


@step(1)
def look_up(draw):
    x = draw.tensor(I8, U8)
    y = ops.table(x, draw.data([256], x.dtype).folded)
    return y if draw.random() < 0.5 else ops.saturate(ops.cast(x, I32) * ops.cast(y, I32) >> 7, I8)


@step(4)
def transpose(draw):
    x = draw.tensor(rank=2)
    if draw.random() < 0.4:
        return draw.choice([ops.channels_first, ops.channels_last])(x)
    return ops.transpose(x, draw.sample(range(x.ndim), x.ndim))


@step(4)
def reshape(draw):
    x = draw.tensor(rank=1)
    shape = list(x.shape)
    for _ in range(draw.choice([1, 1, 2, 3])):
        axis, factor = draw.randrange(len(shape)), draw.choice([1, 2, 2, 3, 4])
        if draw.random() < 0.5:
            shape[axis : axis + 2] = [E.volume(shape[axis : axis + 2])]
        elif len(shape) < 5 and E.same(shape[axis] % factor, 0):
            shape[axis : axis + 1] = draw.sample([factor, shape[axis] // factor], 2)
    return ops.reshape(x, shape)


@step(3)
def cut(draw):
    x = draw.tensor(rank=1)
    for axis in draw.axes(x):
        bounds = draw.choice([None, 1, 2, -2]), draw.choice([None, None, -1, 3])
        x = ops.slice_axis(x, axis, *bounds, draw.choice([1, 1, 1, 2, -1, -3]))
    return x


@step(2)
def split(draw):
    x = draw.tensor(rank=1)
    axis = draw.axis(x)
    first = draw.choice([E.smaller(1, x.shape[axis]), x.shape[axis] // 2])
    return ops.split(x, [first, x.shape[axis] - first], axis)


@step(5)
def concat(draw):
    x = draw.tensor(rank=1)
    axis = draw.axis(x)

    def fits(y):
        return y.ndim == x.ndim and all(
            n == axis or E.same(y.shape[n], x.shape[n]) for n in range(x.ndim)
        )

    parts = [x, *(draw.tensor(x.dtype, such=fits) for _ in range(draw.choice([1, 1, 2, 3, 9])))]
    if draw.random() < 0.1:
        parts.append(draw.data(ops.with_axis(x.shape, axis, 1), x.dtype))
    draw.shuffle(parts)
    return ops.concat(parts, axis)


@step(3)
def pad(draw):
    x = draw.tensor(rank=1)
    padded = draw.choice([draw.axes(x), range(1, x.ndim - 1)])
    pads = [tuple(draw.choices(range(3), k=2)) if n in padded else (0, 0) for n in range(x.ndim)]
    mode = draw.choice([0, 0, 0, 1, "edge", "reflect", "symmetric", "wrap"])
    return (ops.pad if isinstance(mode, int) else ops.pad_from_border)(x, pads, mode)


@step(2)
def repeat(draw):
    x = draw.tensor(such=lambda x: x.ndim < 5)
    if draw.random() < 0.4:
        return ops.tile(x, draw.choices([1, 1, 2], k=x.ndim))
    x = ops.expand_dims(x, [draw.randrange(x.ndim + 1)])
    return ops.broadcast_to(x, [draw.choice([2, 3]) if E.same(n, 1) else n for n in x.shape])


@step(2)
def gather(draw):
    x = draw.tensor(rank=1)
    axis = draw.axis(x)
    if draw.random() < 0.3:
        index = draw.indices(ops.with_axis(x.shape, axis, 3), x.shape[axis])
        return ops.take_along(x, index, axis)
    return ops.take(x, draw.indices(draw.choice([(), (5,), (2, 3)]), x.shape[axis]), axis)


@step(1)
def resize(draw):
    x = draw.image(F32)
    for axis in range(1, x.ndim - 1):
        at = ops.iota([x.shape[axis] * 2], 0, I32)
        share = ops.cast(at % 2, F32) / 2
        x = ops.resample(x, axis, [at // 2, at // 2 + 1], draw.choice([(), [1 - share, share]]))
    return x


@step(2)
def scatter(draw):
    x = draw.tensor(F32, I32, I8, rank=1)
    axis, kind = draw.axis(x), draw.choice(["set", "add", "max"])
    updates = ops.slice_axis(draw.tensor(x.dtype, such=shaped_like(x)), axis, 0, 3)
    if draw.random() < 0.5:
        return ops.scatter_along(x, draw.indices(updates.shape, x.shape[axis]), updates, axis, kind)
    index = draw.indices((updates.shape[axis], 1), x.shape[axis])
    return ops.scatter_nd(ops.move_axis(x, axis, 0), index, ops.move_axis(updates, axis, 0), kind)


@step(4, rounds=True)
def reduce(draw):
    x = draw.tensor(rank=1)
    kind, keepdims = draw.choice(["add", "add", "min", "max"]), draw.random() < 0.7
    if kind == "add" and x.dtype is F32:
        return ops.mean(x, draw.axes(x), keepdims=keepdims)
    return ops.reduce(kind, x, draw.axes(x), keepdims=keepdims)


@step(4, rounds=True)
def normalize(draw):
    x = draw.tensor(F32, rank=1)
    if draw.random() < 0.5:
        return draw.choice([ops.softmax, ops.log_softmax])(x, draw.axis(x))
    return ops.normalize(x, draw.axes(x), 0.5, center=draw.random() < 0.7)


@step(2)
def rank(draw):
    x = draw.tensor(F32, I8, I32, rank=1, exact=True)
    axis, flag = draw.axis(x), draw.random() < 0.5
    if draw.random() < 0.5:
        return ops.arg_extreme(draw.choice(["min", "max"]), x, axis, last=flag, dtype=I32)
    count = E.smaller(x.shape[axis], draw.choice([1, 3, 40]))
    order = ops.argsort(x, axis, descending=flag, count=count)
    return [order, ops.take_along(x, order, axis, negative="clamp")]


@step(1, rounds=True)
def scan(draw):
    x = draw.tensor(F32, I32, rank=1)
    axis, exclusive, reverse = draw.axis(x), draw.random() < 0.5, draw.random() < 0.5
    total = ops.scan("add", x, axis, exclusive=exclusive, reverse=reverse)
    return total / x.shape[axis] if x.dtype is F32 else total


def _weights(draw, x, shape, terms):
    """Weights for `x`, and the zero points of both."""
    if x.dtype is F32:
        return draw.data(shape, scale=max(int(terms), 1) ** -0.5), 0, 0
    w = draw.data(shape, draw.choice([I8, x.dtype]) if x.dtype is not I16 else I8)
    zeros = [draw.choice([0, draw.randint(y.dtype.lowest, y.dtype.highest)]) for y in (x, w)]
    return w, 0 if x.dtype is I16 else zeros[0], zeros[1]


def _finish(draw, y):
    """What follows a layer's sums: a bias, and batch norm or requantization."""
    channels = y.shape[-1:]
    if draw.random() < 0.7:
        y = y + draw.data(channels, y.dtype)
    if y.dtype is F32:
        return y * draw.data(channels, scale=0.5) + 0.25 if draw.random() < 0.3 else y
    if draw.random() < 0.15:
        return y
    shape = draw.choice([(), channels])
    multiplier = draw.data(shape, I32, low=1 << 30, high=(1 << 31) - 1)
    shift = draw.data(shape, I32, low=draw.choice([30, 38]), high=41)
    y = ops.rescale(y, multiplier, shift, double=draw.random() < 0.7)
    return ops.saturate(y + draw.randrange(100), draw.choice([I8, U8]))


def _convolve(draw, x, kind):
    size, options = draw.window(x)
    need(is_fixed(x.shape[-1]) and (x.shape[-1] or kind != "depthwise"))
    x = ops.slice_axis(x, -1, 0, 80) if x.shape[-1] > 80 else x
    channels, outputs, groups = int(x.shape[-1]), draw.choice(CHANNELS), 1
    if kind == "pointwise":
        size, options = [1] * len(size), {}
    elif kind == "depthwise":
        groups, outputs = channels, channels * draw.choice([1, 1, 1, 2, 3])
    elif kind == "grouped" or (kind == "transposed" and draw.random() < 0.3):
        groups = draw.choice([n for n in range(1, 5) if channels % n == 0])
        outputs = groups * draw.choice(CHANNELS[:8])
    shape = (outputs, *size, channels // groups)
    w, x_zero, w_zero = _weights(draw, x, shape, E.volume(shape[1:]))
    options |= {"groups": groups, "x_zero": x_zero, "w_zero": w_zero}
    if kind != "transposed":
        return _finish(draw, ops.conv(x, w, **options))
    del options["padding"]
    extents = [n * k for n, k in zip(x.shape[1:-1], options["stride"], strict=True)]
    before = [draw.randrange(k) for k in size]
    return _finish(draw, ops.conv_transpose(x, w, before=before, extents=extents, **options))


@step(10, rounds=True)
def convolution(draw):
    kinds = ["dense", "dense", "pointwise", "pointwise", "depthwise", "depthwise", "grouped"]
    x = draw.image(*draw.choice([(F32,), (F32, I8, U8)]))
    if x.dtype is I8 and draw.random() < 0.15:
        x = ops.cast(x, I16) * 100
    return _convolve(draw, x, draw.choice([*kinds, "transposed"]))


@step(2, rounds=True)
def inverted_residual(draw):
    x = draw.image(F32, I8, U8)
    for kind in ("pointwise", "depthwise", "pointwise")[draw.randrange(2) :]:
        x = _convolve(draw, x, kind)
        need(x.dtype is not I32)
        x = ops.clip(x, 0, 6) if x.dtype is F32 else x
    return x


@step(2, rounds=True)
def side_branch(draw):
    """A sum whose later operand arrives through a view."""
    x = draw.tensor(F32, rank=1)
    other = draw.tensor(F32, such=shaped_like(x))
    side = ops.flip(ops.softmax(other, draw.axis(other)), draw.axes(other))
    return ops.maximum(*draw.sample([x, side], 2))


@step(4, rounds=True)
def dense(draw):
    x = draw.tensor(F32, I8, U8, rank=1, such=lambda x: is_within(x.shape[-1], 0, 500))
    need(is_fixed(x.shape[-1]))
    results = []
    for _ in range(draw.choice([1, 1, 1, 2, 3])):
        w, x_zero, w_zero = _weights(draw, x, (x.shape[-1], draw.choice(CHANNELS)), x.shape[-1])
        results.append(_finish(draw, ops.matmul(x, w, a_zero=x_zero, b_zero=w_zero)))
    return results


@step(3, rounds=True)
def attention(draw):
    q = draw.tensor(F32, I8, rank=2, such=lambda x: is_within(x.shape[-2], 0, 80))
    k = draw.tensor(q.dtype, such=shaped_like(q))
    zero = draw.randrange(9) * (q.dtype is I8)
    scores = ops.matmul(q, ops.move_axis(k, -1, -2), a_zero=zero, b_zero=-zero)
    if q.dtype is I8:
        return scores
    scores = scores / q.shape[-1]
    if draw.random() < 0.3:
        return scores
    return ops.matmul(ops.softmax(scores), draw.tensor(F32, such=shaped_like(q)))


@step(3, rounds=True)
def pool(draw):
    x = draw.image(F32, I8, U8)
    size, options = draw.window(x)
    options["dilation"] = None
    if draw.random() < 0.5:
        return ops.pool("max", x, size, **options)
    if x.dtype is F32:
        return ops.average_pool(x, size, **options)
    return ops.pool("add", ops.cast(x, I32), size, **options)


@step(2, rounds=True)
def recurrence(draw):
    x = draw.tensor(F32, rank=2, such=lambda x: is_within(x.shape[0], 1, 20))
    need(is_fixed(x.shape[-1]) and 0 < x.shape[-1] < 80)
    w = draw.data([x.shape[-1]] * 2, scale=0.5 / int(x.shape[-1]))
    first = ops.reduce("add", ops.slice_axis(x, 0, 0, 1), [0], keepdims=False)
    style = draw.randrange(4)

    def body(n, carried):
        row = ops.take(x, n, 0, negative="clamp")
        new = ops.unary("tanh", ops.matmul(carried[0], w) + row)
        rows = [[new], [new, new], [carried[1], first], [ops.concat([new, row], -1)]][style]
        return [[new, carried[0]], [new, new], [carried[1], new], [new, carried[1]]][style], rows

    carried, rows = ops.loop(body, [first, ops.full(first.shape, 0, F32)], count=x.shape[0])
    return [*carried, *rows]


@step(1)
def branch(draw):
    x, flags = draw.tensor(F32, I32), draw.tensor(I8, U8)
    y, taken = draw.partner(x), ops.reduce("add", flags) % 2
    need(y.ndim <= x.ndim and shaped_like(x)(x + y))
    return ops.cond(taken, lambda: [x + y, x], lambda: [-x, ops.flip(x, range(x.ndim))])


@step(2)
def shuffle_state(draw):
    """Carried tensors that overwrite one another, through a nested branch or loop at times."""
    x, flags = draw.tensor(F32, I32, rank=1), draw.tensor(I8, U8)
    other = draw.tensor(x.dtype, such=shaped_like(x))
    taken = ops.cast(ops.reduce("add", flags, keepdims=False), I32)
    updates = [
        lambda a, b, n: a,
        lambda a, b, n: a + b,
        lambda a, b, n: ops.maximum(a, 1) - b,
        lambda a, b, n: ops.flip(a, [0]) - b,
        lambda a, b, n: ops.reduce("max", a, [-1]) - b,
        lambda a, b, n: ops.cond((taken + n) % 2, lambda: [a - b], lambda: [b])[0],
        lambda a, b, n: ops.loop(lambda _, c: ([c[0] - c[1], c[1]], []), [a, b], count=2)[0][0],
    ]
    plan = [(draw.choice(updates), draw.randrange(3 + k), draw.randrange(3 + k)) for k in range(4)]
    picks = draw.choices(range(7), k=4)

    def body(n, carried):
        values = list(carried)
        for update, a, b in plan:
            values.append(update(values[a], values[b], n))
        return [values[k] for k in picks[:3]], [values[picks[3]]]

    carried, rows = ops.loop(body, [x, other, x], count=3)
    return [*carried, *rows]


@step(1)
def count_down(draw):
    x, flags = draw.tensor(F32, I32), draw.tensor(I8, U8)
    left = ops.cast(ops.reduce("max", flags, keepdims=False), I32) % 4

    def body(n, carried):
        flipped = ops.flip(carried[2], range(x.ndim))
        return [carried[1] > 1, carried[1] - 1, flipped + ops.cast(n, x.dtype)], []

    return ops.loop(body, [left > 0, left, x], conditional=True)[0][2]
