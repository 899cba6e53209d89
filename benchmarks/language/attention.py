"""Shows that the memory of causal attention grows with its length, and not with its square."""

import numpy as np
import onnx

import edgefuse as ef
from benchmarks.shapes.bench import heading, row
from conformance.onnx_models import TOLERANCE, error

HEADS, WIDTH, LENGTHS = 32, 64, (1024, 2048, 4096)
_SHAPE = f"float[1, {HEADS}, length, {WIDTH}]"
_MODEL = f"""
    <ir_version: 10, opset_import: ["" : 23]>
    attention ({_SHAPE} q, {_SHAPE} k, {_SHAPE} v) => ({_SHAPE} y) {{
        y = Attention <is_causal = 1> (q, k, v)
    }}
"""


def _last_row(q, k, v):
    scores = q[:, :, -1:].astype(np.float64) @ k.swapaxes(2, 3) / np.sqrt(WIDTH)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def _report(bench, name, sizes, found=""):
    linear = sizes[-1] <= 1.1 * sizes[0] * LENGTHS[-1] / LENGTHS[0]
    row(
        name, *(f"{size / 2**20:.1f}" for size in sizes), "linear" if linear else "QUADRATIC", found
    )
    if not linear:
        bench.failures.append(f"attention on {name}: its memory grows faster than its length")


def measure(bench):
    heading(
        f"Causal attention with {HEADS} heads of {WIDTH}: the arena, in MiB.",
        *("Where", *(f"{length:,} tokens" for length in LENGTHS), "Growth", "Error"),
    )
    source = onnx.parser.parse_model(_MODEL).SerializeToString()
    shapes = [(1, HEADS, length, WIDTH) for length in LENGTHS]
    with bench.measuring("attention"):
        model, sizes, errors = ef.load(source, bench.backend), [], []
        for shape in shapes:
            feeds = list(np.random.default_rng(0).standard_normal((3, *shape), np.float32))
            errors.append(error(model.run(feeds)["y"][:, :, -1:], _last_row(*feeds)))
            sizes.append(model.plan.arena_bytes)
        _report(bench, f"{bench.backend}, run", sizes, f"{np.max(errors):.0e}")
        if not np.max(errors) <= TOLERANCE:
            bench.failures.append("attention: the last position is wrong")
        for target in ("cortex-a76", "mali-g610", "opencl-desktop", "h100"):
            modules = [ef.compile(source, target, shapes=dict.fromkeys("qkv", x)) for x in shapes]
            _report(bench, f"{target}, compiled", [module.plan.arena_bytes for module in modules])
