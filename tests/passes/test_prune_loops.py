"""Results of loops and branches that are not asked for."""

import numpy as np
import onnx
import onnxruntime
import pytest

import edgefuse as ef
from tests.backends import assert_matches
from tests.graphs import noise

HEADER = '<ir_version: 9, opset_import: ["" : 19]>'
BRANCHES = """
    branches (bool first, float[n, 8] x) => (float[n, 8] a, float[n, n] b) {
        a, b = If(first) <
            then_branch = one () => (float[n, 8] p, float[n, n] q) {
                p = Exp(x)
                t = Transpose(x)
                [dear] q = MatMul(p, t)
            },
            else_branch = other () => (float[n, 8] r, float[n, n] s) {
                r = Neg(x)
                u = Transpose(x)
                [dear] s = MatMul(r, u)
            }>
    }
"""
LOOP = """
    steps (bool first, float[5, 8] x) => (float[5, 8] a, float[5, 8] b, float[4, 5, 8] c) {
        count = Constant<value = int64 {4}>()
        b, feeder, a, c = Loop(count, first, x, x, x) <
            body = step (int64 i, bool on, float[5, 8] p, float[5, 8] q, float[5, 8] r) => (
                bool more, float[5, 8] p2, float[5, 8] q2, float[5, 8] r2, float[5, 8] row
            ) {
                [dear] p2 = Softmax(p)
                q2 = Tanh(q)
                r2 = Add(r, q)
                total = ReduceSum<keepdims = 0>(r2)
                limit = Constant<value = float {1000}>()
                more = Less(total, limit)
                row = Neg(q)
            }>
    }
"""


@pytest.mark.parametrize(("text", "wanted"), [(BRANCHES, "a"), (LOOP, "a"), (LOOP, "c")])
def test_only_the_work_for_the_wanted_output_remains(text, wanted):
    file = onnx.parser.parse_model(HEADER + text).SerializeToString()
    model, peer = ef.load(file, "cpu", outputs=[wanted]), onnxruntime.InferenceSession(file)
    for first, offset in (True, 0), (False, 0), (True, 12):  # The last one ends the loop early.
        if first or wanted == "a":
            feeds = {"first": np.array(first), "x": noise(5, 8) + offset}
            assert_matches(model.run(feeds)[wanted], peer.run([wanted], feeds)[0])
    assert not any("dear" in node for kernel in model.plan.kernels for node in kernel.nodes)
    whole = ef.compile(file, "x86-64-v2", shapes={"x": (5, 8)})
    assert any("dear" in node for kernel in whole.plan.kernels for node in kernel.nodes)
