"""docs/operators.md says what the importers do now."""

import runpy
from pathlib import Path

import pytest
from onnx import defs

from edgefuse.importers.onnx.registry import NEWEST_OPSET

GENERATOR = Path(__file__).parents[1] / "docs" / "generate_operators.py"


def test_the_page_is_current():
    if defs.onnx_opset_version() < NEWEST_OPSET:
        pytest.skip(f"the page lists ONNX's opset {NEWEST_OPSET}, which this onnx package lacks")
    generator = runpy.run_path(str(GENERATOR))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), (
        f"docs/operators.md is out of date. Run: {generator['COMMAND']}"
    )
