"""The arena of every real model, against what is alive in it and against the unfused file."""

import os
from pathlib import Path

import pytest

import edgefuse as ef
from edgefuse.compiler import assembly
from edgefuse.program import Code
from edgefuse.target import NAMED
from tests.memory.peaks import in_arena, live_peak, unfused_peak
from tests.memory.test_planner import assert_apart

FOLDER = Path(os.environ.get("EDGEFUSE_MODELS", "absent"))
NAMES = sorted(
    str(path.relative_to(FOLDER))
    for suffix in ("tflite", "onnx", "tosa", "circle")
    for path in FOLDER.rglob(f"*.{suffix}")
)
SHAPES = {
    "ppocr_cls.onnx": {"x": (1, 3, 48, 192)},
    "silero_vad.onnx": {"input": (1, 576), "state": (2, 1, 128)},
}
FLOOR = 256 << 10
"""The arena may be 1.1 times the unfused peak, or this much more than it."""


@pytest.fixture(autouse=True)
def no_printing(monkeypatch):
    """Memory does not depend on the kernels' text, which takes long to write."""
    monkeypatch.setattr(assembly, "legalize", lambda kernel, _: kernel)
    monkeypatch.setattr(assembly, "print_kernel", lambda *_: Code("", "", (), 0, 0, (1,), True))


@pytest.mark.parametrize("target", ["x86-64-v4-vnni", "opencl-desktop", "mali-g610", "h100"])
@pytest.mark.parametrize("name", NAMES or ["none"])
def test_the_arena_is_near_its_least(models, name, target):
    """On a GPU, a length that varies is rounded up by as much as a quarter."""
    options = {"threads": 2, "shapes": SHAPES.get(name), "cache": False}
    module = ef.compile(models / name, target, **options)
    plan, unfused = module.plan, unfused_peak(models / name, module.typical)
    tensors = in_arena(plan)
    assert_apart(*([getattr(t, key) for t in tensors] for key in ("lifetime", "nbytes", "offset")))
    assert all(t.offset + t.nbytes <= plan.arena_bytes for t in tensors)
    assert plan.peak_live_bytes == live_peak(plan)
    is_rounded = NAMED[target].has_work_groups and any(
        not isinstance(n, int) for x in module.inputs for n in x.shape
    )
    assert plan.arena_bytes <= (1.25 if is_rounded else 1.05) * live_peak(plan)
    assert plan.arena_bytes <= max(1.1 * unfused, unfused + FLOOR)
