import ctypes
import gc
import mmap
import os
import sys
import weakref
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import edgefuse as ef
from tests.api.devices import altered, count_calls, counting, page_aligned, require_import
from tests.backends import require

X = counting(1, 4, 16, 16)


@pytest.fixture
def importer(device):
    require_import(device, "host")
    return device


def test_a_wrapped_array_is_the_same_memory(importer, doubler, monkeypatch):
    x, y = page_aligned(X), page_aligned(X)
    assert importer.can_wrap(x)
    doubler.run([X])
    compiles = count_calls(monkeypatch, importer._driver, "prepare")
    with importer.wrap(x) as source, importer.wrap(y) as target:
        for frame in (X, -X):
            x[...] = frame
            doubler.run([source], out={"y": target})
            assert_array_equal(y, frame * 2 + 1)
        with source.map() as array:
            assert np.shares_memory(array, x)
    assert compiles == []


def test_a_tensor_keeps_what_it_wraps_alive(importer):
    x = page_aligned(X)
    owner, tensor = weakref.ref(x.base), importer.wrap(x)
    del x
    gc.collect()
    assert_array_equal(tensor.numpy(), X)
    tensor.close()
    assert owner() is None


def test_shared_memory_can_be_closed_after_its_tensor(importer, doubler):
    memory = SharedMemory(create=True, size=X.nbytes)
    try:
        memory.buf[:] = X.tobytes()
        with importer.wrap(memory, shape=X.shape, dtype="float32") as tensor:
            assert_array_equal(doubler.run([tensor])["y"], X * 2 + 1)
        memory.close()
    finally:
        memory.unlink()


def test_a_mapped_buffer_cannot_be_closed_under_its_tensor(importer):
    memory = mmap.mmap(-1, X.nbytes)
    tensor = importer.wrap(memory, dtype="float32")
    assert tensor.shape == (X.size,)
    with pytest.raises(BufferError):
        memory.close()


def test_strided_memory_is_wrapped_as_it_is(importer, doubler):
    x = page_aligned(counting(1, 4, 16, 32))
    tensor = importer.wrap(x[..., :16])
    assert tensor.strides == x.strides
    doubler.run([X], out={"y": tensor})
    assert_array_equal(x[..., :16], X * 2 + 1)
    assert_array_equal(x[..., 16:], counting(1, 4, 16, 32)[..., 16:])


def test_read_only_memory_is_never_written(importer, doubler):
    x = page_aligned(X)
    x.flags.writeable = False
    if importer.backend == "cuda" and not importer.can_wrap(x):
        pytest.skip("this GPU cannot lock read-only memory")
    tensor = importer.wrap(x)
    assert_array_equal(doubler.run([tensor])["y"], X * 2 + 1)
    for write in (tensor.map, lambda: tensor.copy_from(X), lambda: doubler.run([X], {"y": tensor})):
        with pytest.raises(ef.InputError, match="read-only"):
            write()


def one_byte_in(array):
    raw = page_aligned(np.zeros(array.nbytes + 1, np.uint8))
    view = raw[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


REFUSALS = {
    "misaligned": lambda: (one_byte_in(X), {}),
    "too short": lambda: (page_aligned(X), {"shape": (2, *X.shape[1:])}),
    "negative": lambda: (page_aligned(X)[:, ::-1], {}),
    "has gaps": lambda: (page_aligned(X)[..., ::2], {"shape": (4,)}),
    "Python objects": lambda: (np.array([None]), {}),
    "no array": lambda: ([1.0], {}),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_says_why(device, reason):
    x, options = REFUSALS[reason]()
    with pytest.raises(ef.InputError, match=reason):
        device.wrap(x, **options)
    assert options or not device.can_wrap(x)


def test_a_device_says_if_it_imports_host_memory(device):
    assert device.can_wrap(page_aligned(X)) == ("host" in device.imports)


@pytest.mark.parametrize("shape", [X.shape, (1, 32, 32, 32)])
def test_run_takes_what_cannot_be_imported(doubler, shape):
    x = counting(*shape)
    frozen = page_aligned(x)
    frozen.flags.writeable = False
    awkward = [one_byte_in(x), np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2]]
    for array in (*awkward, frozen, page_aligned(x), x[:, ::-1].copy()[:, ::-1]):
        for _ in range(2):
            assert_array_equal(doubler.run([array])["y"], x * 2 + 1)
    for array in (*awkward, page_aligned(x)):
        for _ in range(2):
            array[...] = 0
            assert doubler.run([x], out={"y": array})["y"] is array
            assert_array_equal(array, x * 2 + 1)


def test_run_imports_large_arrays_on_a_unified_gpu(device, doubler, monkeypatch):
    if device.backend == "cpu" or not device._sharing.is_unified:
        pytest.skip("not a GPU driver that works in host memory")
    x, y = page_aligned(counting(1, 32, 32, 32)), page_aligned(counting(1, 32, 32, 32))
    moved = [count_calls(monkeypatch, device._driver, name) for name in ("send", "fetch")]
    for _ in range(3):
        x += 1
        doubler.run([x], out={"y": y})
        assert_array_equal(y, x * 2 + 1)
    assert not any(moved)


@pytest.fixture
def frames():
    """The path of a file in memory."""
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs memfd_create")
    with open(os.memfd_create("frames"), "wb", buffering=0) as file:
        file.write(bytes(4096 + 12) + np.repeat(X, 2, axis=2).tobytes())
        yield Path(f"/proc/self/fd/{file.fileno()}")


def test_a_descriptor_with_an_offset_and_strides(device, doubler, frames):
    require_import(device, "fd")
    with frames.open("r+b") as file:
        tensor = device.wrap_fd(
            file.fileno(), X.shape, "float32", offset=4096 + 12, strides=(8192, 2048, 128, 4)
        )
    doubler.run([tensor], out={"y": tensor})
    stored = np.fromfile(frames, np.float32, offset=4096 + 12).reshape(1, 4, 32, 16)
    assert_array_equal(stored[:, :, ::2], X * 2 + 1)
    assert_array_equal(stored[:, :, 1::2], X)


def test_descriptors_that_will_not_do(frames):
    device = ef.device("cpu")
    with frames.open("rb") as file:
        with pytest.raises(ef.InputError, match="too short"):
            device.wrap_fd(file.fileno(), (2, 1024), "float32", offset=8192)
        with pytest.raises(ef.InputError, match="misaligned"):
            device.wrap_fd(file.fileno(), (4,), "float32", offset=1)
        with pytest.raises(ef.InputError, match="read-only"):
            device.wrap_fd(file.fileno(), (4,), "float32").map("w")
        closed = file.fileno()
    with pytest.raises(ef.InputError, match="cannot be mapped"):
        device.wrap_fd(closed, (4,), "float32")


@pytest.mark.skipif(sys.platform != "win32", reason="other systems share memory by descriptors")
def test_windows_takes_no_descriptor():
    with open(__file__, "rb") as file, pytest.raises(ef.InputError, match="Windows has no dma-buf"):
        ef.device("cpu").wrap_fd(file.fileno(), (4,), "float32")


READ, WRITE, END = 1, 3, 4


@pytest.fixture
def syncs(monkeypatch):
    """Every descriptor passes for a dma-buf, and this list gains the flags of each of its syncs."""
    from edgefuse.session import wrapping

    def ioctl(_, call, flags):
        assert call == 0x40086200
        calls.append(flags[0])

    calls = []
    monkeypatch.setattr(wrapping, "is_dma_buf", lambda fd: True)
    monkeypatch.setattr("fcntl.ioctl", ioctl)
    return calls


def test_a_dma_buf_is_synchronized_around_the_host_s_use(frames, syncs):
    cpu, b = ef.device("cpu"), ef.Builder()
    b.output("y", b.input("x", (8,)) + 1)
    model, other = ef.load(b.graph(), cpu), cpu.empty((8,))
    with frames.open("r+b") as file:
        dense = cpu.wrap_fd(file.fileno(), (8,), "float32", offset=4096 + 12)
        strided = cpu.wrap_fd(file.fileno(), (8,), "float32", offset=4096 + 12, strides=(8,))
    for tensor in (dense, strided):
        uses = [
            (READ, lambda x: model.run([x])),
            (READ, other.copy_from),
            (READ, ef.Tensor.numpy),
            (READ, lambda x: x.map("r").unmap()),
            (WRITE, lambda x: x.map().unmap()),
            (WRITE, lambda x: x.copy_from(other)),
            (WRITE, lambda x: model.run([other], out={"y": x})),
        ]
        for flags, use in uses:
            syncs.clear()
            use(tensor)
            assert syncs == [flags, flags | END]


def test_a_run_reads_a_dma_buf_only_once_it_is_synchronized(frames, syncs, monkeypatch):
    """The frame arrives with the sync, as it does where the processor's cache was stale."""
    b = ef.Builder()
    b.output("y", b.input("x", (4,)) + 1)
    with frames.open("r+b") as file:
        tensor = ef.device("cpu").wrap_fd(file.fileno(), (4,), "float32")
        frame = counting(4).tobytes()
        monkeypatch.setattr("fcntl.ioctl", lambda fd, *_: os.pwrite(fd, frame, 0))
        assert_array_equal(ef.load(b.graph(), "cpu").run([tensor])["y"], [1, 2, 3, 4])


def test_memory_that_the_driver_would_copy_is_never_taken(tmp_path, monkeypatch):
    """Rusticl works in the heap, and keeps a copy of what it cannot import."""
    cl = pytest.importorskip("pyopencl")
    device = ef.device(require("opencl"))
    require_import(device, "host")
    device, b = altered(device), ef.Builder()
    assert "host" in device.imports
    b.output("y", b.input("x", (1 << 15,)) + 1)
    model = ef.load(b.graph(), device)
    x, y = (np.memmap(tmp_path / name, np.float32, "w+", shape=1 << 15) for name in "xy")
    x, y = x.view(np.ndarray), y.view(np.ndarray)

    def copy_of(data):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(device._driver.queue.context, flags, hostbuf=data)

    assert device.can_wrap(x)
    monkeypatch.setattr(device._sharing, "_over", copy_of)
    for memory in (x, np.memmap(tmp_path / "x", np.float32, "r")):
        with pytest.raises(ef.InputError, match="would work in a copy"):
            device.wrap(memory)
    assert not x.any()
    for value in (1, 2):
        x[:] = value
        model.run([x], out={"y": y})
        assert (y == value + 1).all()


def test_arm_drivers_import_through_their_extension(frames, monkeypatch):
    """A stand-in for clImportMemoryARM, over a driver that works in host memory."""
    cl = pytest.importorskip("pyopencl")
    from edgefuse.runtime.sharing import opencl
    from edgefuse.session import wrapping

    device = ef.device(require("opencl"))
    require_import(device, "host")
    device, kinds, maps = altered(device), [], []

    def import_memory(context, flags, properties, what, nbytes, status):
        name, kind, end = (ctypes.c_ssize_t * 3).from_address(properties)
        kinds.append((name, kind, end))
        assert nbytes % 64 == 0
        if kind == 0x40B4:
            maps.append(mmap.mmap(ctypes.c_int.from_address(what).value, nbytes))
            what = np.frombuffer(maps[-1], np.uint8).ctypes.data
        memory = (ctypes.c_ubyte * nbytes).from_address(what)
        owner = cl.Context.from_int_ptr(context)
        buffer = cl.Buffer(owner, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        opencl.library.clRetainMemObject(ctypes.c_void_p(buffer.int_ptr))
        return buffer.int_ptr

    device._sharing.extensions += ["cl_arm_import_memory_host", "cl_arm_import_memory_dma_buf"]
    device._sharing.import_memory = opencl.ImportMemory(import_memory)
    for module in (wrapping, opencl):
        monkeypatch.setattr(module, "is_dma_buf", lambda fd: True)
    b = ef.Builder()
    b.output("y", b.input("x", (16,)) + 1)
    y = page_aligned(np.zeros(32, np.float32))
    fd = os.open(frames, os.O_RDWR)
    frame = device.wrap_fd(fd, (16,), "float32", offset=4096 + 12 + 64 * 2 + 4)
    os.close(fd)
    target = device.wrap(y[:16])
    assert "dma_buf" in device.imports
    assert kinds == [(0x40B2, 0x40B4, 0), (0x40B2, 0x40B3, 0)]
    ef.load(b.graph(), device).run([frame], out={"y": target})
    assert_array_equal(y[:15], np.arange(18, 33))
    with pytest.raises(ef.InputError, match="multiple of 64"):
        device.wrap(y[4:])
    # A frame that ends inside a cache line is read in place, and written by the host.
    b = ef.Builder()
    b.output("y", b.input("x", (300, 300, 3), "uint8") + 1)
    x, y = (page_aligned(counting(300, 300, 3, dtype=np.uint8)) for _ in range(2))
    model, target = ef.load(b.graph(), device), device.wrap(y)
    assert not target._open()[1].address.memory.is_writable
    for feed, place in ((device.wrap(x), target), (x, y)):
        y[...] = 0
        model.run([feed], out={"y": place})
        assert_array_equal(y, x + 1)
