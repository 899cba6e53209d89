"""How devices are found and chosen, and what happens when they fail."""

import sys
from dataclasses import replace

import pytest

import edgefuse as ef
from edgefuse.api.inspection import devices_of, missing_backends
from edgefuse.api.loading import Recipe
from edgefuse.runtime import discovery
from edgefuse.runtime.cpu import CpuDriver
from tests.api.files import WIDTH, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise

SMALL, FUNCTION = perceptron_bytes(4)
LARGE = perceptron_bytes(1 << 20)[0]


class Pretender(CpuDriver):
    """The processor, under the name and figures of another device."""

    def __init__(self, name, kind="gpu", fault=None, **figures):
        super().__init__(replace(ef.device("cpu").target, name=name, **figures))
        self.backend, self.kind = "opencl", kind
        if fault:
            setattr(self, fault, self._fail)

    def _fail(self, *_):
        raise ef.DeviceError("CL_OUT_OF_RESOURCES")


@pytest.fixture
def install(monkeypatch):
    def install(*opencl, vulkan=()):
        real, asked = discovery.drivers, []

        def drivers(backend):
            asked.append(backend)
            if backend in ("cpu", "reference"):
                return real(backend)
            if not (found := {"opencl": opencl, "vulkan": vulkan}.get(backend)):
                raise ef.DeviceError(f"there is no {backend} device")
            return list(found)

        monkeypatch.setattr(discovery, "drivers", drivers)
        monkeypatch.setattr(discovery, "may_have_gpu", lambda: True)
        return asked

    return install


def chosen(source):
    model = Recipe(source, threads=2).open()
    return devices_of(model)[0].name, " ".join(model._session.notes)


def test_auto_takes_a_gpu_only_where_it_gains(install):
    cpu = ef.device("cpu").name
    asked = install(Pretender("strong", compute_units=100))
    name, why = chosen(SMALL)
    assert name == cpu and "too small to gain" in why and set(asked) == {"cpu"}
    name, why = chosen(LARGE)
    assert name == "strong" and "a run should take about" in why


@pytest.mark.parametrize(
    ("figures", "reason"),
    [({"kind": "cpu", "compute_units": 100}, "same processor"), ({"compute_units": 1}, "to gain")],
)
def test_auto_passes_over_a_cpu_driver_and_a_weak_gpu(install, figures, reason):
    install(Pretender("other", **figures))
    name, why = chosen(LARGE)
    assert name != "other" and reason in why


def test_auto_takes_vulkan_for_a_gpu_that_no_other_backend_can_use(install, monkeypatch):
    def devices(*opencl, vulkan):
        install(*opencl, vulkan=vulkan)
        return [driver.name for driver in Recipe(LARGE, threads=2).open()._session.devices.drivers]

    cpu, mali = ef.device("cpu").name, Pretender("Mali-G610 (Panfrost)", compute_units=100)
    same, other = (Pretender(name, compute_units=200) for name in ("Mali-G610", "Radeon"))
    assert devices(vulkan=[same]) == ["Mali-G610", cpu]
    assert devices(vulkan=[Pretender("llvmpipe", "cpu", compute_units=200)]) == [cpu]
    assert devices(mali, vulkan=[same]) == [mali.name, cpu]
    assert devices(mali, vulkan=[same, other]) == ["Radeon", mali.name, cpu]
    mali.vendor = other.vendor = 0x13B5
    assert devices(mali, vulkan=[other]) == [mali.name, cpu]
    monkeypatch.setattr("edgefuse.session.devices.fault_of", lambda gpu, _: "wrong" * (gpu is mali))
    assert devices(mali, vulkan=[same]) == ["Mali-G610", cpu]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no device nodes")
def test_no_device_node_means_no_gpu(tmp_path):
    assert not discovery.may_have_gpu(tmp_path)
    (tmp_path / "mali0").touch()
    assert discovery.may_have_gpu(tmp_path)


@pytest.mark.parametrize("fault", ["prepare", "load", "upload", "allocate", "record"])
def test_a_faulty_driver_gives_way_with_a_warning(install, monkeypatch, fault):
    install(Pretender("faulty", fault=fault, compute_units=100))
    with pytest.raises(ef.DeviceError, match="CL_OUT_OF_RESOURCES"):
        ef.load(SMALL, "opencl", cache=False)
    monkeypatch.setattr("edgefuse.session.devices._cpu_seconds", lambda *_: 1.0)
    for backend in ("auto", ["opencl", "cpu"]):
        with pytest.warns(RuntimeWarning, match="faulty.*CL_OUT_OF_RESOURCES"):
            model = ef.load(SMALL, backend, cache=False)
        assert {kernel.backend for kernel in model.plan.kernels} == {"cpu"}
        assert "CL_OUT_OF_RESOURCES" in model.plan.notes[-1]
        assert_matches(model.run([noise(4, WIDTH)])["y"], FUNCTION(noise(4, WIDTH)))


def test_a_fault_in_a_run_leaves_the_model_usable(device, monkeypatch):
    model, x = ef.load(SMALL, device), noise(4, WIDTH)
    model.run([x])
    (workspace,) = model._session.pool.members[0].by_driver.values()
    executable = model._latest[0].stages[0].executable
    with monkeypatch.context() as patch:
        patch.setattr(workspace.replay(executable, ()), "run", Pretender._fail)
        for _ in range(20):
            with pytest.raises(ef.DeviceError, match="CL_OUT_OF_RESOURCES"):
                model.run([x])
    assert_matches(model.run([x])["y"], FUNCTION(x))


def test_names_and_lists(install):
    asked = install(Pretender("first"), Pretender("second"))
    ef.load(SMALL, ["cpu", "opencl"])
    assert set(asked) == {"cpu"}
    assert [d.backend for d in ef.devices()] == ["opencl", "opencl", "cpu", "reference"]
    assert ef.device("opencl").name == "first" and ef.device("opencl:1") == ef.devices()[1]
    assert missing_backends() == {x: f"there is no {x} device" for x in ("cuda", "vulkan")}
    for backend in ("opencl:2", "cuda", ["cuda", "opencl:2"]):
        with pytest.raises(ef.DeviceError, match="there is no"):
            ef.load(SMALL, backend)
    model = ef.load(SMALL, ["cuda", "opencl:1", "cpu"])
    assert devices_of(model)[0].name == "second"
    assert model.plan.notes[0] == "cuda is not available: there is no cuda device"
