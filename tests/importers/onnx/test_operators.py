"""Standard operators, in the versions and cases that the node tests leave out."""

import numpy as np
import pytest

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, check, integers, normal, session, standard

X, IMAGE = normal(2, 3, 4), normal(2, 4, 6, 7)
REGIONS = np.array([[0, 0, 6, 5], [1.3, 2, 4.5, 3.1], [-3, -2, 20, 9], [2, 2, 2, 2]], np.float32)
ALIGNED = [IMAGE, REGIONS, [0, 1, 1, 0]]
STRIDES = {"strides": [3, 4]}
BINS = {"output_height": 2, "output_width": 3}
OLD = [
    (7, "Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [IMAGE, [1.0, 1.0, 2.0, 3.0]], {"mode": "linear"}),
    (10, "Resize", [IMAGE, [1.0, 1.0, 0.6, 2.5]], {}),
    (7, "Slice", [X], {"starts": [1, -3], "ends": [9, -1], "axes": [1, 2]}),
    (7, "Pad", [X], {"pads": [0, 1, 2, 0, 2, 1], "mode": "reflect"}),
    (7, "Clip", [X], {"min": -0.5}),
    (7, "TopK", [X], {"k": 2, "axis": 1, "outputs": 2}),
    (7, "Split", [X], {"split": [1, 3], "axis": 2, "outputs": 2}),
    (7, "BatchNormalization", [X, X[0], X[1], -X[0], abs(X[1])], {"spatial": 0}),
    (9, "Scatter", [X, np.zeros((1, 3, 4), np.int64), -X[:1]], {}),
    (
        11,
        "Resize",
        [IMAGE, np.zeros(0, np.float32), [1.0, 1.0, 2.0, 1.5]],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"},
    ),
    (11, "Softmax", [X], {}),
    (11, "LogSoftmax", [X], {"axis": 0}),
    (11, "Hardmax", [X], {}),
    (11, "ReduceSum", [X], {"axes": [0, -1], "keepdims": 0}),
    (11, "Unsqueeze", [X], {"axes": [-1, 0]}),
    (10, "RoiAlign", ALIGNED, BINS),
    (7, "ImageScaler", [IMAGE], {"scale": 1 / 255, "bias": [0.1, -0.2, 0.3, 0.0]}),
    (8, "ImageScaler", [IMAGE[:1, :1]], {"bias": [2.0]}),
    (7, "Affine", [X], {"alpha": 1.5, "beta": -0.25}),
    (7, "Scale", [X], {"scale": -3.0}),
    (7, "ScaledTanh", [X], {"alpha": 1.7, "beta": 0.6}),
    (7, "ParametricSoftplus", [X * 50], {"alpha": 0.5, "beta": 2.0}),
    (7, "ThresholdedRelu", [X], {"alpha": 0.3}),
    (7, "Crop", [IMAGE], {"border": [1, 2, 3, 0]}),
    (9, "Crop", [IMAGE], {"border": [3, 1, 0, 0], "scale": [1, 4]}),
    (9, "DynamicSlice", [X, [1, -3], [9, -1], [1, 2]], {}),
    (7, "DynamicSlice", [X, [1], [2]], {}),
    (7, "MeanVarianceNormalization", [IMAGE + 3], {}),
    (8, "MeanVarianceNormalization", [IMAGE + 3], {"across_channels": 1}),
    (7, "MeanVarianceNormalization", [IMAGE + 3], {"normalize_variance": 0}),
]
NEW = [
    ("RoiAlign", ALIGNED, {**BINS, "spatial_scale": 0.7}),
    ("RoiAlign", ALIGNED, {**BINS, "sampling_ratio": 2, "mode": "max"}),
    ("MaxRoiPool", [IMAGE, np.insert(REGIONS, 0, [0, 1, 1, 0], 1)], {"pooled_shape": [2, 3]}),
    ("GridSample", [IMAGE, normal(2, 3, 3, 2) * 2], {"padding_mode": "reflection"}),
    ("GridSample", [IMAGE, normal(2, 3, 3, 2)], {"mode": "cubic", "padding_mode": "border"}),
    ("GridSample", [IMAGE, normal(2, 3, 3, 2) * 2], {"mode": "nearest"}),
    (
        "DeformConv",
        [IMAGE, normal(6, 2, 2, 3), normal(2, 24, 3, 7), normal(6), normal(2, 12, 3, 7)],
        {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [0, 1, 0, 1]},
    ),
    ("Conv", [normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 2)], {"dilations": [1, 1, 2]}),
    (
        "ConvTranspose",
        [IMAGE, normal(4, 3, 3, 2), normal(6)],
        {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 2]},
    ),
    ("AffineGrid", [normal(1, 2, 3), [1, 3, 5, 6]], {}),
    ("AffineGrid", [normal(1, 3, 4), [1, 1, 4, 3, 2]], {"align_corners": 1}),
    ("AffineGrid", [normal(2, 2, 3), [2, 1, 1, 1]], {}),
    ("Col2Im", [normal(2, 8, 9), [5, 6], [2, 2]], {"strides": [2, 2], "pads": [1, 0, 0, 0]}),
    ("MaxPool", [normal(1, 2, 1, 5)], {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ("AveragePool", [normal(1, 2, 2, 5)], {"kernel_shape": [3, 2], "strides": [2, 2]}),
    ("Det", [normal(3, 5, 5)], {}),
    ("Det", [np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]], np.float32)], {}),
    ("Einsum", [X, normal(2, 5, 4), normal(5)], {"equation": "bik,bjk,j->ib"}),
    ("Einsum", [normal(2, 1, 3, 4), normal(1, 5, 4, 2)], {"equation": "...ij,...jk"}),
    ("Einsum", [normal(3, 3, 4), normal(2)], {"equation": "iij,a"}),
    ("Unique", [integers(np.int64, 9, 2, low=0, high=1)], {"axis": 0, "sorted": 0, "outputs": 4}),
    ("Compress", [X, [False, False]], {"axis": 1}),
    ("STFT", [normal(2, 100, 1), 16, abs(normal(32))], {}),
]
CASES = OLD + [(22 if row[0] == "DeformConv" else 21, *row) for row in NEW]


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "attributes"), CASES, ids=[f"{b}-{a}" for a, b, *_ in CASES]
)
def test_operator(quick_backend, opset, op_type, inputs, attributes):
    g = Graph(opset)
    results = g.node(op_type, g.input(inputs[0]), *inputs[1:], **attributes)
    g.check(quick_backend, *([results] if isinstance(results, str) else results))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("AffineGrid", [normal(2, 2, 3), [2, 3, 1, 6]], {"align_corners": 1}),
        ("ConvTranspose", [X[None], normal(2, 2, 1, 3)], {"auto_pad": "SAME_UPPER", **STRIDES}),
        ("ConvTranspose", [X[None], normal(2, 2, 2, 1)], {"auto_pad": "SAME_LOWER", **STRIDES}),
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_extent_of_one_where_onnx_runtime_departs(quick_backend, op_type, inputs, attributes):
    g = Graph()
    y = g.node(op_type, g.input(inputs[0]), *inputs[1:], **attributes)
    g.check(quick_backend, y, oracle=standard)


def test_an_attention_mask_broadcasts_along_the_keys(quick_backend):
    def file(mask):
        g = Graph(23)
        return g.file(g.Attention(IMAGE, g.input(IMAGE), -IMAGE, mask)), g.feeds

    (short, feeds), (whole, same) = file(normal(6, 1)), file(np.tile(normal(6, 1), 6))
    (actual,) = ef.load(short, quick_backend).run(feeds).values()
    assert_matches(actual, session(whole).run(None, same)[0])


@pytest.mark.parametrize("length", [1200, 1031])
def test_long_fourier_transforms(quick_backend, length):
    g, signal = Graph(), normal(2, length, 2)
    (actual,) = ef.load(g.file(g.DFT(g.input(signal))), quick_backend).run(g.feeds).values()
    expected = np.fft.fft(signal.view(np.complex64)[..., 0].astype(np.complex128))
    assert_matches(actual, np.stack([expected.real, expected.imag], -1).astype(np.float32), 1e-5)


def test_a_detection_head_whose_size_depends_on_the_data(backend):
    g = Graph()
    corners = abs(normal(1, 60, 2)) * 4
    boxes, scores = np.concatenate([corners, corners + 3], 2), g.input(normal(1, 3, 60))
    kept = g.NonMaxSuppression(boxes, scores, [10], [0.4], [1.0])
    y = g.Exp(g.Gather(boxes[0], g.Gather(kept, 2, axis=1)))
    shifts = 0, -1, -9, 0.5
    check(g.file(kept, y), backend, *({scores: normal(1, 3, 60) + shift} for shift in shifts))


def test_random_numbers_have_their_distribution_and_differ_between_runs(backend):
    g = Graph()
    x = g.input(np.zeros(20_000, np.float32))
    logits = np.log(np.array([[0.1, 0.6, 0.3]], np.float32))
    outputs = (
        g.RandomUniformLike(x, low=2.0, high=4.0),
        g.RandomNormalLike(x, mean=1.0, scale=3.0),
        g.Multinomial(logits, sample_size=20_000),
    )
    model = ef.load(g.file(*outputs), backend)
    uniform, gaussian, classes = model.run(g.feeds).values()
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [2, 2.5, 3, 4], atol=0.03)
    np.testing.assert_allclose(np.quantile(gaussian, [0.1587, 0.5, 0.9772]), [-2, 1, 7], atol=0.2)
    np.testing.assert_allclose(np.bincount(classes[0]) / 20_000, [0.1, 0.6, 0.3], atol=0.015)
    later = model.run(g.feeds)[outputs[0]]
    correlations = np.corrcoef([uniform, np.roll(uniform, 1), gaussian, later])
    np.testing.assert_allclose(correlations, np.eye(4), atol=0.03)
    model.reset()
    np.testing.assert_array_equal(model.run(g.feeds)[outputs[0]], uniform)


@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (2, 8, "height", "width")])
def test_a_group_norm_as_exporters_spell_it(backend, shape):
    g = Graph()
    x = g.Conv(g.input(normal(2, 8, 5, 7), shape), normal(24, 8, 1, 1))
    y = g.InstanceNormalization(g.Reshape(x, [0, 6, -1]), normal(6), normal(6, seed=1))
    g.check(backend, g.Mul(g.Reshape(y, g.Shape(x)), normal(24, 1, 1)))
