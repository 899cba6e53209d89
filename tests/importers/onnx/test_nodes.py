"""The node tests of the `onnx` package, on `cpu`."""

import pytest

from conformance.onnx_nodes import node_tests, run_case

PARTS = 16
INEXACT = {
    "test_attention_4d_causal_fp16_expanded",  # Its softmax is rounded to float16 at every step.
    "test_dft_inverse",  # Its zeros hold the rounding noise of a float32 FFT.
    "test_dft_inverse_opset19",
}
REASONS = (
    "must be tensors",
    "of type string",
    "training mode",
    "lacks: ai.onnx.ml.",
    "lacks: ai.onnx.preview.training.",
    "lacks: DequantizePacked",
    "lacks: ImageDecoder",
    "lacks: TfIdfVectorizer",
    "FlexAttention): the sub-graph",
    'input "optional_input"',
)


@pytest.mark.parametrize("part", range(PARTS))
def test_each_passes_or_is_refused_for_a_stated_reason(part):
    cases = node_tests()[part::PARTS]
    outcomes = {case.name: run_case(case, "cpu") for case in cases}
    unexpected = {
        name: (outcome, reason)
        for name, (outcome, reason) in outcomes.items()
        if outcome != "passed"
        and not (outcome == "inexact" and name in INEXACT)
        and not (outcome == "refused" and any(known in reason for known in REASONS))
    }
    assert not unexpected
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) >= 0.9 * len(cases)
