"""DLPack, and the caller's own OpenCL queue."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import edgefuse as ef
from tests.api.devices import counting, page_aligned, require_import, tensor_of
from tests.backends import BACKENDS, require

X = counting(1, 4, 16, 16)


class Foreign:
    """Another library's array: it speaks only DLPack, as that was before version 1."""

    def __init__(self, inner):
        self._inner = inner

    def __dlpack__(self, stream=None):
        return self._inner.__dlpack__()

    def __dlpack_device__(self):
        return self._inner.__dlpack_device__()


def require_lending(device):
    if "dlpack" not in device.exports:
        with pytest.raises(BufferError, match="lends no memory"):
            tensor_of(device, X).__dlpack__()
        pytest.skip(f"{device.name} lends no memory")


def test_dlpack_objects_feed_and_receive(device, doubler):
    require_lending(device)
    for wrap in (np.array, lambda array: tensor_of(device, array)):
        x, y = wrap(X), wrap(-X)
        doubler.run([Foreign(x)], out={"y": Foreign(y)})
        assert_array_equal(y if wrap is np.array else y.numpy(), X * 2 + 1)


def test_dlpack_round_trip_shares_memory_and_keeps_it(device):
    require_lending(device)
    parent = tensor_of(device, X)
    if device.target.has_work_groups and "host" in device.exports:
        origin = (0, 1, 0, 4)  # It comes back as host memory, which must be aligned.
    else:
        origin = (0, 1, 2, 3)
    again = device.wrap(Foreign(parent.sub(origin, (1, 2, 3, 4))))
    parent.copy_from(-X)
    parent.close()
    gc.collect()
    others = [tensor_of(device, X) for _ in range(4)]
    _, h, w, c = origin
    assert_array_equal(again.numpy(), -X[:, h : h + 2, w : w + 3, c : c + 4])
    del others


def test_numpy_takes_a_tensor_by_dlpack(device):
    tensor = tensor_of(device, X)
    if "host" not in device.exports:
        if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            assert_array_equal(np.from_dlpack(tensor, device="cpu"), X)
        return
    array = np.from_dlpack(tensor)
    tensor.copy_from(-X)
    tensor.close()
    assert_array_equal(array, -X)


def test_host_dlpack_objects_are_wrapped(device):
    require_import(device, "host")
    x = page_aligned(X)
    device.wrap(Foreign(x)).copy_from(-X)
    assert_array_equal(x, -X)


def on_cuda(library):
    if "cuda" not in BACKENDS:
        pytest.skip("cuda is not under test")
    require("cuda")
    b = ef.Builder()
    b.output("y", b.input("x", X.shape) * 2 + 1)
    return pytest.importorskip(library), ef.load(b.graph(), "cuda")


def test_torch_on_cuda():
    torch, model = on_cuda("torch")
    x = torch.from_numpy(X).cuda()
    wide = torch.zeros(1, 4, 16, 32, device="cuda")
    model.run([x], out={"y": wide[..., 3:19]})
    assert_array_equal(wide[..., 3:19].cpu(), X * 2 + 1)
    assert not wide[..., :3].any() and not wide[..., 19:].any()
    y = ef.device("cuda").empty(X.shape)
    model.run([x.permute(0, 1, 3, 2)], out={"y": y})
    shared = torch.from_dlpack(y)
    assert shared.data_ptr() == y.native
    assert_array_equal(shared.cpu(), X.transpose(0, 1, 3, 2) * 2 + 1)


def test_cupy_on_cuda():
    cupy, model = on_cuda("cupy")
    x, y = cupy.asarray(X), ef.device("cuda").empty(X.shape)
    wrapped = ef.device("cuda").wrap(x)
    assert wrapped.native == x.data.ptr
    model.run([wrapped], out={"y": y})
    assert_array_equal(cupy.from_dlpack(y).get(), X * 2 + 1)


@pytest.fixture(scope="module")
def queue():
    if "opencl" not in BACKENDS:
        pytest.skip("opencl is not under test")
    import pyopencl as cl

    return cl.CommandQueue(cl.Context([ef.device(require("opencl"))._driver.device]))


def test_the_caller_s_queue_and_buffers(queue):
    import pyopencl as cl
    import pyopencl.array

    device = ef.Device.from_opencl(queue)
    b = ef.Builder()
    b.output("y", b.input("x", X.shape) * 2 + 1)
    model, y = ef.load(b.graph(), device), device.empty(X.shape)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, X.nbytes)
    x = device.wrap(buffer, shape=X.shape, dtype="float32")
    pending = cl.enqueue_copy(queue, buffer, X, is_blocking=False)
    model.run([x], out={"y": y})
    result = np.empty_like(X)
    cl.enqueue_copy(queue, result, y.native)
    pending.wait()
    assert x.native == buffer
    assert_array_equal(result, X * 2 + 1)

    buffer.release()
    ours = y.native
    y.close()
    assert_array_equal(x.numpy(), X)
    cl.enqueue_copy(queue, result, ours)
    assert_array_equal(result, X * 2 + 1)

    both = pyopencl.array.to_device(queue, np.concatenate([X, -X]))
    model.run([both[1:]], out={"y": both[:1]})
    assert_array_equal(both.get(), np.concatenate([-2 * X + 1, -X]))


def test_buffers_that_will_not_do(queue):
    import pyopencl as cl

    device = ef.Device.from_opencl(queue)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 64)
    with pytest.raises(ef.InputError, match="too short"):
        device.wrap(buffer, shape=(17,), dtype="float32")
    with pytest.raises(ef.InputError, match="read-only"):
        device.wrap(buffer).map("w")
    with pytest.raises(ef.InputError, match="another OpenCL context"):
        ef.device("opencl").wrap(buffer)
    with pytest.raises(ef.InputError, match="CommandQueue"):
        ef.Device.from_opencl(queue.context)
