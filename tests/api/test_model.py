import gc

import numpy as np
import pytest
from onnx import helper

import edgefuse as ef
from edgefuse.api.inspection import model_file, profile
from edgefuse.runtime.queued import GroupSizeError
from tests.api.devices import altered, count_calls
from tests.api.files import WIDTH, file_of, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise

X = noise(4, WIDTH)
FILE, FUNCTION = perceptron_bytes(4)


def test_sources(tmp_path):
    path = tmp_path / "weights.bin"
    path.write_bytes(FILE)
    for source in (path, str(path), FILE, bytearray(FILE), memoryview(FILE)):
        model = ef.load(source, "reference")
        assert_matches(model.run({"x": X})["y"], FUNCTION(X))
    assert [(s.name, s.dtype, s.shape) for s in model.inputs] == [("x", np.float32, (4, WIDTH))]
    for source in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(ef.ModelError, match="cannot read"):
            ef.load(source)


BAD_ARGUMENTS = {
    "a model is a path": {"source": 3},
    "hf://owner/repo/file": {"source": "hf://owner/repo"},
    "no backend 'metal'": {"backend": "metal"},
    "no backend 'cpu:x'": {"backend": ["cpu:x"]},
    "no backend 'opncl'": {"backend": ["cpu", "opncl"]},
    "empty list": {"backend": []},
    "threads must be": {"threads": 0},
    "precision must be": {"precision": "int8"},
    "cache must be": {"cache": 3},
    "a folder, not ''": {"cache": ""},
    "a folder, not 'a": {"cache": "a\0"},
    "ef.Arena": {"arena": "cpu"},
    "list of tensor names": {"outputs": "y"},
    'no tensor "z"': {"outputs": ["z"]},
    "no signatures": {"signature": "serve"},
    "custom_ops must be": {"custom_ops": {"A": 1}},
    'no input "z"; it has "x"': {"shapes": {"z": (1,)}},
    "must have shape": {"shapes": {"x": (5, WIDTH)}},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(message):
    with pytest.raises(ef.InputError, match=message):
        ef.load(**{"source": FILE, "backend": "cpu", **BAD_ARGUMENTS[message]})


@pytest.fixture(scope="module")
def imager():
    model = file_of(
        [helper.make_node("Neg", ["image"], ["y"])], {"image": ["n", 3, 8, 8]}, {"y": None}
    )
    model = ef.load(model.SerializeToString(), "cpu")
    model.run([np.zeros((1, 3, 8, 8), np.float32)])
    return model


class Unplaced:
    """As a tensor on PyTorch's meta device is."""

    def __dlpack_device__(self):
        raise ValueError("unknown device type")


IMAGE = noise(1, 3, 8, 8)
BAD_RUNS = {
    r'"image" must be float32, not float64': ([IMAGE.astype(float)], None),
    r"must be float32, not >f4": ([IMAGE.astype(">f4")], None),
    r"\('n', 3, 8, 8\), not \(1, 8, 8, 3\).*NHWC.*x.transpose\(0, 3, 1, 2\)": (
        [IMAGE.transpose(0, 2, 3, 1)], None,
    ),
    r"x\[None\].transpose": ([IMAGE[0].T], None),
    "Add the batch axis": ([IMAGE[0]], None),
    "must be an array of float32.*not list": ([IMAGE.tolist()], None),
    '"image": the Unplaced refuses DLPack': ([Unplaced()], None),
    'no input "img"; it has "image"': ({"img": IMAGE}, None),
    'no input "mask"': ({"image": IMAGE, "mask": IMAGE}, None),
    '"image".*is missing': ({}, None),
    r'takes 1 inputs \("image"\), not 2': ([IMAGE, IMAGE], None),
    "dict by name or a list in order, not ndarray": (IMAGE, None),
    'no output "z"': ([IMAGE], {"z": IMAGE.copy()}),
    "out must be a dict": ([IMAGE], [IMAGE.copy()]),
    '"y" must be float32': ([IMAGE], {"y": IMAGE.astype(float)}),
    r'"y" has shape \(1, 3, 8, 8\)': ([IMAGE], {"y": IMAGE[0].copy()}),
    "read-only": ([IMAGE], {"y": np.broadcast_to(IMAGE, IMAGE.shape)}),
    "elements overlap": (
        [IMAGE], {"y": np.lib.stride_tricks.as_strided(IMAGE.copy(), strides=(4, 4, 4, 4))},
    ),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD_RUNS)
def test_bad_runs_leave_the_model_usable(imager, message):
    with pytest.raises(ef.InputError, match=message):
        imager.run(*BAD_RUNS[message])
    assert_matches(imager.run([IMAGE])["y"], -IMAGE)


def test_outputs_are_the_caller_s_to_keep(backend):
    model = ef.load(FILE, backend, outputs=["y", "hidden"])
    kept = [model.run([X * scale]) for scale in (1, 2, 3)]
    given = np.empty_like(X)
    for _ in range(2):
        results = model.run([X], out={"hidden": given})
        assert list(results) == ["y", "hidden"] and results["hidden"] is given
    for scale, results in enumerate(kept, 1):
        assert_matches(results["y"], FUNCTION(X * scale))
        assert results["y"].flags.writeable
    assert_matches(given, kept[0]["hidden"])
    with pytest.raises(ef.InputError, match="the same memory"):
        model.run([X], out={"y": given, "hidden": given})
    in_place = X.copy()
    model.run([in_place], out={"hidden": in_place})
    assert_matches(in_place, given)


def test_close_spares_clones():
    with ef.load(FILE, "cpu") as model:
        twin = model.clone()
    for use in (lambda: model.run([X]), model.clone, lambda: model.plan):
        with pytest.raises(ef.InputError, match="closed"):
            use()
    model.close()
    assert_matches(twin.run([X])["y"], FUNCTION(X))


def test_the_plan_follows_the_latest_shapes():
    def input_bytes():
        return next(t.nbytes for t in model.plan.tensors if (t.name, t.role) == ("x", "user"))

    model = ef.load(perceptron_bytes()[0], "cpu")
    assert input_bytes() == 4 * WIDTH and "has not run yet" in model.plan.notes[-1]
    model = ef.load(perceptron_bytes()[0], "cpu", shapes={"x": (3, WIDTH)})
    assert input_bytes() == 3 * 4 * WIDTH
    for rows in (3, 3, 7, 7, 3):
        model.run([noise(rows, WIDTH)])
        assert input_bytes() == rows * 4 * WIDTH


def test_the_plan_and_the_profile_describe_each_kernel(kernel_backend):
    model = ef.load(FILE, kernel_backend)
    plan, timed = model.plan, profile(model, [X])
    assert [node for kernel in plan.kernels for node in kernel.nodes] == ["one", "rectify", "two"]
    assert all(k.backend == kernel_backend and k.source for k in plan.kernels)
    assert [t.id for t in plan.tensors] == list(range(len(plan.tensors)))
    roles = {t.name: t.role for t in plan.tensors}
    assert [roles[n] for n in ("x", "first", "product", "y")] == [
        "user",
        "constant",
        "virtual",
        "user",
    ]
    assert [plan.tensors[n].name for n in plan.kernels[-1].writes] == ["y"]
    assert sum(entry.flops for entry in timed) == 2 * 2 * X.size * WIDTH
    assert all(
        entry.seconds > 0 and entry.traffic and entry.arithmetic == "float" for entry in timed
    )
    assert model_file(model).layers() == ["product", "hidden", "y"]


def test_work_groups_shrink_until_the_driver_takes_them(device, monkeypatch):
    if device.backend == "cpu":
        pytest.skip("a processor has no work-groups")
    device, blocks = altered(device), []
    real = device._driver.compile

    def compile_small(codes):
        blocks.append(max(int(np.prod(code.block)) for code in codes))
        if blocks[-1] > 20:
            raise GroupSizeError("kernel", blocks[-1], 20)
        return real(codes)

    monkeypatch.setattr(device._driver, "compile", compile_small)
    b = ef.Builder()
    b.output("y", -b.input("x", (4096,)))
    assert_matches(ef.load(b.graph(), device, cache=False).run([noise(4096)])["y"], -noise(4096))
    assert blocks[0] > 20 >= blocks[-1]


def test_new_lengths_compile_nothing(monkeypatch):
    source, function = perceptron_bytes()
    driver = ef.device("cpu")._driver
    work = [count_calls(monkeypatch, driver, name) for name in ("upload", "prepare", "record")]
    model = ef.load(source, "cpu", cache=False, threads=1)
    counts = list(map(len, work))
    for rows in range(100):
        x = noise(rows, WIDTH)
        assert_matches(model.run([x])["y"], function(x))
    assert all(counts) and list(map(len, work)) == counts


def test_other_shapes_than_those_given_compile_once_and_share_the_weights(monkeypatch, tmp_path):
    source, function = perceptron_bytes()
    driver = ef.device("cpu")._driver
    model = ef.load(source, "cpu", cache=tmp_path, threads=1, shapes={"x": (40, WIDTH)})
    uploads, compiles = (count_calls(monkeypatch, driver, name) for name in ("upload", "load"))
    for rows in (41, 40, 1, 0, 77):
        x = noise(rows, WIDTH)
        assert_matches(model.run([x])["y"], function(x))
    assert (len(uploads), len(compiles)) == (0, 1)
    assert len(list((tmp_path / "weights").iterdir())) == 1


def test_a_large_file_is_let_go_and_never_read_once_changed(tmp_path):
    path, x = tmp_path / "large.onnx", noise(2, 512)
    source, function = perceptron_bytes(width=512)
    path.write_bytes(source)
    model = ef.load(path, "cpu", shapes={"x": x.shape})
    references = [ef.load(path, "reference"), ef.load(path, ["reference"], shapes={"x": x.shape})]
    origin = model._session.loader.origin
    gc.collect()
    assert origin._file is None and not origin.content._mapped
    path.write_bytes(b"")
    for survivor in (model, *references):
        assert_matches(survivor.run([x])["y"], function(x))
    with pytest.raises(ef.ModelError, match="overwritten after it was loaded"):
        model.run([x[:1]])

    path.write_bytes(source)
    model = ef.load(path, "cpu", cache=False)
    path.unlink()
    assert_matches(model.run([x])["y"], function(x))


@pytest.mark.parametrize(
    "step", ["source.origin.open_model", "compiler.pipeline.trace_fixed", "reference.run_graph"]
)
def test_running_out_of_host_memory_is_a_device_error(monkeypatch, step):
    def exhausted(*_):
        raise MemoryError("unable to allocate")

    monkeypatch.setattr(f"edgefuse.{step}", exhausted)
    with pytest.raises(ef.DeviceError, match="too little memory"):
        ef.load(FILE, "reference", cache=False).run([X])
