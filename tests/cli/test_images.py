"""Photos, as cameras and editors save them, reach the model as the same pixels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.graphs import noise
from tests.importers.tflite.builder import GraphBuilder

PIXELS = noise(4, 6, 3, dtype=np.uint8)
GREY = PIXELS[..., 0]
ORIENTATION = 0x0112


@pytest.fixture
def photo(echo):
    echo(x="uint8[1,4,6,3]")
    Image.fromarray(PIXELS).save("photo.png")
    return "photo.png"


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, PIXELS[:, ::-1]),
        (3, np.rot90(PIXELS, 2)),
        (6, np.rot90(PIXELS)),
        (8, np.rot90(PIXELS, 3)),
    ],
)
def test_exif_rotation_is_undone(edgefuse, photo, orientation, stored):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.fromarray(stored).save(photo, exif=exif)
    np.testing.assert_array_equal(edgefuse.fed(photo)[0], PIXELS)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("grey16.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("grey16.tiff", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("grey_alpha.png", Image.fromarray(GREY).convert("LA"), GREY[..., None]),
        ("two_levels.png", Image.fromarray(GREY > 99), 255 * (GREY[..., None] > 99)),
        ("opaque.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("palette.png", Image.fromarray(PIXELS).quantize(24), PIXELS),
        ("print.tiff", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("clear.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)), 255),
        ("half_clear.png", Image.new("RGBA", (6, 4), (0, 255, 0, 51)), [204, 255, 204]),
    ],
)
def test_pixel_formats(edgefuse, photo, name, image, expected):
    image.save(name)
    np.testing.assert_array_equal(edgefuse.fed(name)[0], np.broadcast_to(expected, PIXELS.shape))


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("int8[1,4,6,3]", [], PIXELS[None] - 128.0),
        ("int32[1,4,6,3]", [], PIXELS[None]),
        ("uint8[1,4,6,3]", ["--bgr"], PIXELS[None, ..., ::-1]),
        ("uint8[2,4,6,3]", [], np.stack([PIXELS, PIXELS])),
        ("uint8[3,4,6]", [], PIXELS.transpose(2, 0, 1)),
        ("uint8[n,3,h,w]", [], PIXELS.transpose(2, 0, 1)[None]),
        ("uint8[1,4,6]", [], np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
        ("float[1,4,6,3]", [], PIXELS[None] / 255),
        ("float[1,4,6,3]", ["--normalize", "signed"], PIXELS[None] / 127.5 - 1),
        ("float[1,4,6,3]", ["--mean", "1,2,3", "--std", "2"], (PIXELS[None] - [1, 2, 3]) / 2),
        ("float[1,4,6,3]", ["--mean", ".5", "--std", ".25"], (PIXELS[None] / 255 - 0.5) / 0.25),
        (
            "float[1,3,4,6]",
            ["--normalize", "imagenet"],
            np.moveaxis((PIXELS[None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 3, 1),
        ),
    ],
)
def test_layouts_and_ranges(edgefuse, echo, photo, kind, options, expected):
    echo(x=kind)
    fed = edgefuse.fed(photo, *options)
    assert fed.shape == expected.shape
    np.testing.assert_allclose(fed, expected, atol=1e-5)


def test_normalized_pixels_are_quantized(edgefuse, photo):
    graph = GraphBuilder()
    graph.output(graph.input(np.zeros((1, 4, 6, 3), np.int8), scale=2 / 255 / 1.7, zero_point=-9))
    Path("echo.onnx").write_bytes(graph.build())
    expected = np.clip(np.rint((PIXELS / 127.5 - 1) / (2 / 255 / 1.7) - 9), -128, 127)
    np.testing.assert_array_equal(edgefuse.fed(photo, "--normalize", "signed")[0], expected)


def test_crop_and_pad_keep_proportions(edgefuse, echo, photo):
    echo(x="uint8[1,h,w,3]")
    cropped = edgefuse.fed(photo, "--shape", "1,4,4,3", "--resize", "crop")
    np.testing.assert_array_equal(cropped[0], PIXELS[:, 1:5])
    padded = edgefuse.fed(photo, "--shape", "1,6,6,3", "--resize", "pad")
    np.testing.assert_array_equal(padded[0], np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)]))


def test_what_is_no_photo_is_named(edgefuse, echo, photo):
    Path("cut.png").write_bytes(Path(photo).read_bytes()[:70])
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    assert "cannot read the image cut.png" in edgefuse.error("run", "echo.onnx", "cut.png")
    assert "Save HEIC photos as JPEG" in edgefuse.error("run", "echo.onnx", "phone.heic")
    assert "3 channels" in edgefuse.error("run", "echo.onnx", photo, "--mean", "1,2")
    echo(x="float[1,640]")
    assert "is not an image" in edgefuse.error("run", "echo.onnx", photo)
