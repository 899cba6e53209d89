"""Attention's kernels, against the definition in float64."""

import math

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.graph import apply, constant
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from tests.graphs import load_function, noise
from tests.isolation import GuardedDriver, IsolatedModel
from tests.templates.cpu.processors import driver_for

LOWEST = np.finfo(np.float32).min


def definition(q, k, v, seen=True, bias=None, sinks=None):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    if bias is not None:  # In float32, where the lowest float swallows a score.
        logits = (logits.astype(np.float32) + bias).astype(np.float64)
    logits = np.where(seen, logits, -np.inf)
    with np.errstate(all="ignore"):
        peak = logits.max(3, keepdims=True, initial=-np.inf)
        powers = np.exp(logits - peak)
        extra = 0 if sinks is None else np.exp(sinks[:, None, None] - peak)
        return powers / (powers.sum(3, keepdims=True) + extra) @ v


def distance(q, k):
    """How far each key lies behind each query, if the queries are the last tokens."""
    return np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - np.arange(k.shape[2])


def causal(q, k, v, behind=None, **options):
    sight = ops.Sight(k.shape[2] - q.shape[2], behind, ahead=0)
    return ops.attention(q, k, v, sight=sight, **options).y


def exported(q, k, v, mask):
    """As PyTorch writes it: both operands are scaled, and rows of NaN become zeros."""
    batch, own, keys, size = k.shape
    k, v = (
        ops.reshape(
            ops.broadcast_to(ops.expand_dims(x, [2]), (batch, own, 2, keys, size)),
            (batch, 2 * own, keys, size),
        )
        for x in (k, v)
    )
    scores = ops.matmul(q * size**-0.25, ops.transpose(k, (0, 1, 3, 2)) * size**-0.25) + mask
    return ops.matmul(apply(lambda p: E.select(E.is_nan(p), 0, p), ops.softmax(scores)), v)


def padding_mask(shape):
    """Causal, with some keys of padding on the left. The first queries then see no key at all."""
    batch, _, queries, keys = shape
    seen = np.arange(keys - queries, keys)[:, None] >= np.arange(keys)
    seen = seen & (np.arange(keys) >= np.arange(1, batch + 1).reshape(-1, 1, 1, 1) * keys // 3)
    mask = np.where(seen, np.float32(0), LOWEST)
    mask[:, :, 5:6] = -np.inf
    return mask


def lengths_of(shape):
    return np.int32([0, 37, 290][: shape[0]])


def heads(count, own, depth, columns=None):
    return [("b", count, "m", depth), ("b", own, "n", depth), ("b", own, "n", columns or depth)]


SINKS = noise(8) * 3
# Each has its function, its definition, its inputs' shapes, and what makes a fourth input.
CASES = {
    "causal": (causal, lambda q, k, v: definition(q, k, v, distance(q, k) >= 0), heads(9, 3, 64)),
    "window and sinks": (
        lambda q, k, v: causal(q, k, v, 140, sinks=constant(SINKS)),
        lambda q, k, v: definition(q, k, v, abs(distance(q, k) - 70) <= 70, sinks=SINKS),
        heads(8, 1, 20, 88),
    ),
    "exported": (
        exported,
        lambda q, k, v, mask: np.nan_to_num(definition(q, k, v, bias=mask)),
        [*heads(4, 2, 32), ("b", 1, "m", "n")],
        padding_mask,
    ),
    "lengths": (
        lambda q, k, v, n: ops.attention(q, k, v, sight=ops.Sight(length=n), zero_if_blind=True).y,
        lambda q, k, v, n: np.nan_to_num(
            definition(q, k, v, np.arange(k.shape[2]) < n.reshape(-1, 1, 1, 1))
        ),
        [*heads(2, 2, 7, 5), ("b",)],
        lengths_of,
    ),
    "transposed, with a mask for each head": (
        lambda q, k, v, seen: (
            ops.attention(q, *(ops.move_axis(x, 2, 3) for x in (k, v)), masks=[seen]).y
        ),
        lambda q, k, v, seen: definition(q, k.swapaxes(2, 3), v.swapaxes(2, 3), seen),
        [("b", 4, "m", 24), ("b", 2, 24, "n"), ("b", 2, 40, "n"), ("b", 4, "m", "n")],
        lambda shape: noise(*shape) > 1.5,
    ),
}
SIZES = [(1, 1, 1), (2, 3, 300), (1, 0, 5), (1, 2, 0), (1, 9, 0), (3, 21, 21), (1, 1, 1100),
         (2, 11, 7), (1, 150, 700)]  # fmt: skip


def arrays_at(name, size):
    _, _, declared, *extra = CASES[name]
    sizes = dict(zip("bmn", size, strict=True))
    shapes = [tuple(sizes.get(n, n) for n in shape) for shape in declared]
    arrays = [2 * noise(*shape, seed=n) for n, shape in enumerate(shapes[:3])]
    return arrays + [make(shapes[3]) for make in extra]


def check(model, name, size):
    arrays = arrays_at(name, size)
    np.testing.assert_allclose(model.run(arrays)["y0"], CASES[name][1](*arrays), 2e-5, 4e-5)


def load(name, driver="cpu", **options):
    function, _, declared, *_ = CASES[name]
    return load_function(function, arrays_at(name, (1, 1, 1)), driver, declared=declared, **options)


@pytest.mark.parametrize("name", CASES)
def test_it_is_right_at_every_size_and_touches_no_guard_page(name):
    function, _, declared, *_ = CASES[name]
    guarded = [GuardedDriver(drivers("cpu")[0].target, at_end=end) for end in (True, False)]
    model = IsolatedModel(function, guarded, Options(threads=3), declared)
    for size in SIZES:
        check(model, name, size)
    assert len(model.compiled) == 1


@pytest.mark.parametrize(("name", "size"), [("exported", (2, 1, 130)), ("causal", (1, 5, 290))])
def test_it_is_one_group_with_sizes_built_in(name, size):
    model = load_function(CASES[name][0], arrays_at(name, size), "cpu")
    assert all(kernel.name.startswith("attention") for kernel in model.plan.kernels)
    check(model, name, size)


@pytest.mark.parametrize("cpu", ["x86-64-v3", "neoverse-v1"])
def test_it_is_right_on_other_processors(cpu, tmp_path):
    model = load("window and sinks", driver_for(cpu, tmp_path), threads=1)
    for size in (1, 2, 301), (1, 13, 350):
        check(model, "window and sinks", size)


def test_threads_change_no_bit():
    models = [load("causal", threads=threads) for threads in (1, 5)]
    for size in (1, 1, 2000), (1, 130, 600):
        one, five = (model.run(arrays_at("causal", size))["y0"] for model in models)
        np.testing.assert_array_equal(one, five)


@pytest.mark.parametrize("name", ["window and sinks", "exported"])
@pytest.mark.parametrize("queries", [1, 12])
def test_hidden_keys_are_not_read(name, queries):
    arrays = arrays_at(name, (1, queries, 900))
    arrays[3:] = [np.maximum(mask[:, :, -1:], LOWEST).repeat(queries, 2) for mask in arrays[3:]]
    expected = CASES[name][1](*arrays)
    arrays[1][:, :, :280] = arrays[2][:, :, :280] = np.nan
    np.testing.assert_allclose(load(name).run(arrays)["y0"], expected, 2e-5, 4e-5)


@pytest.mark.parametrize("queries", [1, 12])
def test_a_nan_in_a_visible_key_reaches_its_heads_and_no_others(queries):
    q, k, v = arrays_at("causal", (1, queries, 600))
    k[0, 1, 300, 7] = np.nan
    y = load("causal").run([q, k, v])["y0"]
    assert np.isnan(y[:, 3:6]).all()
    assert np.isfinite(y[:, :3]).all() and np.isfinite(y[:, 6:]).all()
