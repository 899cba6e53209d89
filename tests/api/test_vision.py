"""The operators that take a sketch from a decoder's frame to boxes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import edgefuse as ef
from edgefuse import ops
from tests.backends import assert_matches
from tests.graphs import noise


def computed(function, *arrays, backend="reference", shapes=None):
    b = ef.Builder()
    shapes = shapes or [x.shape for x in arrays]
    results = function(*(b.input(f"x{n}", shapes[n], x.dtype) for n, x in enumerate(arrays)))
    for n, y in enumerate(results if isinstance(results, list) else [results]):
        b.output(f"y{n}", y)
    return list(ef.load(b.graph(), backend).run(list(arrays)).values())


def frames_of(y, u, v):
    """NV12 and I420."""
    rest = (np.stack([u, v], -1), np.stack([u, v], 1))
    return [np.concatenate([y, x.reshape(len(y), -1, y.shape[2])], 1) for x in rest]


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_frames_are_converted_as_pillow_does(backend, dynamic):
    """The height is no multiple of 4, so I420's plane of V starts in the middle of a row."""
    y, u, v = (
        noise(2, *size, dtype=np.uint8, seed=n) for n, size in enumerate([(6, 10), (3, 5), (3, 5)])
    )
    whole = np.stack([y, *(x.repeat(2, 1).repeat(2, 2) for x in (u, v))], -1)
    expected = np.stack(
        [Image.frombytes("YCbCr", (10, 6), x.tobytes()).convert("RGB") for x in whole]
    )

    def both(nv12, i420):
        return [ops.nv12_to_rgb(nv12, full_range=True), ops.i420_to_rgb(i420, full_range=True)]

    shapes = [("n", "rows", "width")] * 2 if dynamic else None
    first, second = computed(both, *frames_of(y, u, v), backend=backend, shapes=shapes)
    np.testing.assert_array_equal(first, second)
    assert np.abs(first.astype(int) - expected).max() <= 1  # Pillow rounds down.


@pytest.mark.parametrize(
    ("standard", "bars"),
    [
        ("bt601", [(81, 90, 240), (145, 54, 34), (41, 240, 110)]),
        ("bt709", [(63, 102, 240), (173, 42, 26), (32, 240, 118)]),
        ("bt2020", [(74, 97, 240), (164, 47, 25), (29, 240, 119)]),
    ],
)
def test_colour_bars(standard, bars):
    """Each standard's codes for red, green and blue, and then for black and white."""
    y, u, v = np.uint8([*bars, (16, 128, 128), (235, 128, 128)]).T.reshape(3, -1, 1, 1)
    frames = frames_of(y.repeat(2, 1).repeat(2, 2), u, v)[0]
    (rgb,) = computed(lambda x: ops.nv12_to_rgb(x, standard=standard), frames)
    assert np.abs(rgb[:3, 1, 1] - 255 * np.eye(3)).max() <= 1  # The codes are rounded.
    assert rgb[3:, 0, 0].tolist() == [[0] * 3, [255] * 3]


@pytest.mark.parametrize("shapes", [None, [(1, None, None)]], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("size", [(4, 4), (6, 5)])
def test_a_frame_of_another_shape_is_refused(size, shapes):
    with pytest.raises(ef.InputError, match="with H and W even"):
        computed(ops.nv12_to_rgb, np.zeros((1, *size), np.uint8), backend="cpu", shapes=shapes)


def oracle(graph, **feeds):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {graph}')
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_warps_of_one_image(backend, mode):
    image, matrices = noise(1, 7, 9, 3), np.float32(np.eye(2, 3) + noise(2, 2, 3) / 2)
    rows, columns = np.mgrid[:5, :6]
    places = np.einsum("nij,jhw->nhwi", matrices, [columns, rows, np.ones_like(rows)])
    (expected,) = oracle(
        f"""g (float[2, 3, 7, 9] x, float[2, 5, 6, 2] grid) => (y)
        {{y = GridSample<align_corners = 1, mode = "{mode}">(x, grid)}}""",
        x=image.repeat(2, 0).transpose(0, 3, 1, 2) - 4,
        grid=np.float32(places / [4, 3] - 1),
    )
    (found,) = computed(
        lambda x, m: ops.warp_affine(x, m, size=(5, 6), mode=mode, value=4),
        *(image, matrices),
        backend=backend,
    )
    assert_matches(found, expected.transpose(0, 2, 3, 1) + 4)


def test_a_constant_matrix_shifts_each_image():
    x = noise(2, 4, 5, 1)
    (found,) = computed(lambda x: ops.warp_affine(x, [[1, 0, 2], [0, 1, 0]], size=(4, 5)), x)
    np.testing.assert_array_equal(found, np.pad(x[:, :, 2:], [(0, 0), (0, 0), (0, 2), (0, 0)]))


def test_top_k(backend):
    x = np.round(noise(9, 4))

    def ends(x):
        return [*ops.top_k(x, 3, axis=0), *ops.top_k(x, 2, largest=False)]

    most, least = np.argsort(-x, 0, "stable")[:3], np.argsort(x, 1, "stable")[:, :2]
    expected = [np.take_along_axis(x, most, 0), most, np.take_along_axis(x, least, 1), least]
    for pair in zip(computed(ends, x, backend=backend), expected, strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize(("classes", "limit"), [(3, 7), (0, 50)])
def test_suppression_keeps_what_onnx_runtime_keeps(backend, classes, limit):
    boxes, scores = noise(40, 4), noise(40, classes or 1, seed=1)
    (kept,) = oracle(
        f"""g (float[1, 40, 4] boxes, float[1, c, 40] scores) => (kept)
        <int64 most = {{{limit}}}, float overlap = {{0.2}}, float least = {{-0.5}}>
        {{kept = NonMaxSuppression(boxes, scores, most, overlap, least)}}""",
        boxes=boxes[None],
        scores=scores.T[None].copy(),
    )
    rows = sorted(((n, c, scores[n, c]) for _, c, n in kept), key=lambda row: -row[2])
    assert 7 < len(rows) < 40
    found = computed(
        lambda *both: ops.non_max_suppression(*both, limit=limit, overlap=0.2, threshold=-0.5),
        *(boxes, scores if classes else scores[:, 0]),
        backend=backend,
    )
    assert list(zip(*found, strict=True)) == [*rows, *[(-1, -1, 0)] * limit][:limit]
