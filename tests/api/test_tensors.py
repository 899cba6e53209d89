import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import edgefuse as ef
from tests.api.devices import count_calls, counting, tensor_of

X = counting(2, 4, 6, 16)
BOXES = [
    ((1, 0, 0, 0), (1, 4, 6, 16)),
    ((0, 0, 0, 8), (2, 4, 6, 8)),
    ((0, 1, 2, 3), (2, 2, 3, 5)),
    ((1, 3, 5, 1), (1, 1, 1, 7)),
    ((0, 0, 0, 15), (2, 4, 6, 1)),
    ((0, 4, 0, 0), (2, 0, 6, 16)),
]


def box(origin, shape):
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_copies_in_and_out(device, dtype, shape):
    tensor = device.empty(shape, dtype)
    data = counting(*shape).astype(tensor.dtype)
    tensor.copy_from(data)
    assert (tensor.shape, tensor.dtype.name) == (shape, dtype)
    assert_array_equal(tensor.numpy(), data, strict=True)
    tensor.numpy()[...] = 1
    assert_array_equal(tensor.numpy(), data)


@pytest.mark.parametrize("blocking", [True, False])
def test_mapping_reads_and_writes(device, blocking):
    tensor = tensor_of(device, X)
    mapping = tensor.map(blocking=blocking)
    mapping.wait()
    assert_array_equal(mapping.array, X)
    mapping.array[0] = -1
    mapping.unmap()
    with tensor.map("w") as array:
        array[1, 0] = -2
    expected = X.copy()
    expected[0], expected[1, 0] = -1, -2
    with tensor.map("r") as array:
        assert_array_equal(array, expected)
        assert not array.flags.writeable


def test_use_after_unmap_or_close(device):
    with tensor_of(device, X) as tensor:
        mapping = tensor.map()
        escaped = mapping.array
        mapping.unmap()
        mapping.unmap()
        with pytest.raises(ef.InputError, match="unmapped"):
            mapping.wait()
    uses = [tensor.numpy, tensor.map, lambda: tensor.native, lambda: tensor.copy_from(X)]
    for use in uses:
        with pytest.raises(ef.InputError, match="closed"):
            use()
    tensor = mapping = uses = None
    gc.collect()
    others = [tensor_of(device, -X) for _ in range(4)]
    assert_array_equal(escaped, X)
    escaped[...] = 0
    assert_array_equal(others[0].numpy(), -X)


def test_a_mapped_tensor_does_not_run(device, doubler):
    parent = tensor_of(device, X)
    left, right = parent.sub((0, 0, 0, 0), (2, 4, 6, 8)), parent.sub(*BOXES[1])
    with left.map():
        for mapped in (left, parent):
            with pytest.raises(ef.InputError, match=r'input "x".*mapped'):
                doubler.run([mapped])
        with pytest.raises(ef.InputError, match=r'output "y".*mapped'):
            doubler.run([right], out={"y": left})
        assert_array_equal(doubler.run([right])["y"], X[..., 8:] * 2 + 1)
    assert_array_equal(doubler.run([parent])["y"], X * 2 + 1)


def test_siblings_mapped_together_keep_each_other_s_writes(device):
    parent = tensor_of(device, X)
    with parent.sub((0, 0, 0, 0), (2, 4, 6, 8)).map() as a, parent.sub(*BOXES[1]).map() as b:
        a[...], b[...] = 1, 2
    assert_array_equal(parent.numpy(), np.broadcast_to(np.repeat([1, 2], 8), X.shape))


@pytest.mark.parametrize(("origin", "shape"), BOXES)
def test_sub_tensors_as_input_and_output(device, doubler, origin, shape):
    source, target = tensor_of(device, X), tensor_of(device, -X)
    part = target.sub(origin, shape)
    assert part.strides == X.strides
    assert doubler.run([source.sub(origin, shape)], out={"y": part})["y"] is part
    expected = -X
    expected[box(origin, shape)] = X[box(origin, shape)] * 2 + 1
    assert_array_equal(target.numpy(), expected)
    assert_array_equal(part.numpy(), expected[box(origin, shape)])


def test_sub_tensors_nest_and_keep_the_memory_alive(device):
    parent = tensor_of(device, X)
    memory = weakref.ref(parent._backing)
    inner = parent.sub((0, 1, 2, 3), (2, 2, 3, 5)).sub((1, 1, 0, 2), (1, 1, 2, 3))
    parent.close()
    assert_array_equal(inner.numpy(), X[1:2, 2:3, 2:4, 5:8])
    with pytest.raises(ef.InputError, match="out of the bounds"):
        inner.sub((0, 0, 0, 1), (1, 1, 1, 3))
    inner.close()
    assert memory() is None


def test_an_output_may_overwrite_its_input(device, doubler):
    tensor = tensor_of(device, X)
    doubler.run(
        [tensor.sub((0, 0, 0, 0), (1, 3, 6, 16))],
        out={"y": tensor.sub((0, 1, 0, 0), (1, 3, 6, 16))},
    )
    assert_array_equal(tensor.numpy()[0, 1:], X[0, :3] * 2 + 1)


def test_strides_of_the_caller_s_choosing(device, doubler):
    channels_first = X.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1).strides
    for strides in (channels_first, (4096, 512, 80, 4)):
        x, y = tensor_of(device, X, strides=strides), device.empty(X.shape, strides=strides)
        doubler.run([x], out={"y": y})
        assert x.strides == strides
        assert_array_equal(y.numpy(), X * 2 + 1)


def test_quantization_follows_sub_tensors(device):
    scales = np.linspace(0.1, 1, 6, dtype=np.float32)
    tensor = device.empty((2, 6), "int8", quantization=(scales, 3, -1))
    scale, zero_point, axis = tensor.sub((0, 2), (1, 3)).quantization
    assert (scale.tolist(), zero_point, axis) == (scales[2:5].tolist(), 3, 1)
    assert device.empty((2,), "uint8", quantization=(0.5, 128)).quantization.scale == 0.5


def test_models_chain_and_a_warm_run_allocates_nothing(device, doubler, monkeypatch):
    x, middle, wide = tensor_of(device, X), device.empty(X.shape), device.empty((2, 4, 6, 32))
    last, on_host = wide.sub((0, 0, 0, 3), X.shape), np.empty_like(X)

    def chain():
        doubler.run({"x": x}, out={"y": middle})
        doubler.run({"x": middle}, out={"y": last})

    chain()
    driver = device._driver
    allocations = count_calls(monkeypatch, driver, "allocate")
    allocations_too = count_calls(monkeypatch, device._sharing, "import_host")
    moved = [count_calls(monkeypatch, driver, n) for n in ("send", "fetch") if hasattr(driver, n)]
    chain()
    assert not any(moved)
    doubler.run({"x": X}, out={"y": on_host})
    assert allocations == allocations_too == []
    assert_array_equal(last.numpy(), X * 4 + 3)
    assert_array_equal(on_host, X * 2 + 1)


def test_tensors_cross_devices(device, doubler):
    host = ef.device("cpu")
    b = ef.Builder()
    b.output("y", -b.input("x", X.shape))
    negate, middle, last = ef.load(b.graph(), host), host.empty(X.shape), device.empty(X.shape)
    negate.run([tensor_of(device, X)], out={"y": last})
    doubler.run([last], out={"y": middle})
    last.copy_from(middle)
    assert_array_equal(last.numpy(), -2 * X + 1)


MISUSES = {
    "must not be negative": lambda d: d.empty((2, -1)),
    "sequence of integers": lambda d: d.empty((2.5,)),
    "not supported": lambda d: d.empty((2,), "complex64"),
    "byte order": lambda d: d.empty((2,), np.dtype(">f4")),
    ">i2 has the wrong byte order": lambda d: d.wrap(bytearray(4), dtype=">i2"),
    "a shape is too large": lambda d: d.empty((0, 1 << 40, 1 << 40)),
    "strides must be below": lambda d: d.empty((1,), strides=(1 << 70,)),
    "strides are in bytes": lambda d: d.empty((2, 8), strides=(8, 1)),
    "overlap": lambda d: d.empty((2, 8), strides=(16, 4)),
    "as many axes": lambda d: d.empty((2, 8), strides=(4,)),
    "positive scales": lambda d: d.empty((2,), "int8", quantization=(0.0, 1)),
    "does not suit float32": lambda d: d.empty((2,), quantization=(0.5, 1)),
    "each have 2 axes": lambda d: d.empty((2, 8)).sub((0,), (1,)),
    "origin must not be negative": lambda d: d.empty((2, 8)).sub((0, -1), (1, 1)),
    "mode must be": lambda d: d.empty((2,)).map("x"),
    "the data is float64": lambda d: d.empty((2,)).copy_from(np.zeros(2)),
    r"of shape \(1,\)": lambda d: d.empty((2,)).copy_from(np.zeros(1, np.float32)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_an_input_error(device, message):
    with pytest.raises(ef.InputError, match=message):
        MISUSES[message](device)


def test_too_large_a_tensor_is_a_device_error(device):
    with pytest.raises(ef.DeviceError, match="needs"):
        device.empty((1 << 30, 1 << 20))
