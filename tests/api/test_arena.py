from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgefuse as ef
from tests.api.devices import altered, count_calls, tensor_of
from tests.backends import assert_matches
from tests.graphs import noise


def layers(rows, width=16):
    """A sketch whose three products all stay alive to its end, with NumPy's answer."""
    weights = [noise(width, width, seed=n) / 4 for n in range(4)]
    b, x = ef.Builder(), noise(rows, width)
    results = []
    for parts, join in (([b.input("x", x.shape)], ef.ops.matmul), ([x], np.matmul)):
        for w in weights[:3]:
            parts.append(join(parts[-1], w))
        results.append(join(parts[3], weights[3]) + parts[1] * parts[2])
    b.output("y", results[0])
    return b.graph(), x, results[1]


def test_models_share_one_allocation(device, monkeypatch):
    arena, cases = ef.Arena(device), [layers(8), layers(64)]
    models = [ef.load(graph, arena=arena) for graph, _, _ in cases]
    sizes = [model.plan.arena_bytes for model in models]
    assert 0 < sizes[0] < sizes[1] == arena.nbytes

    def run(n):
        assert_matches(models[n % 2].run([cases[n % 2][1]])["y"], cases[n % 2][2])

    run(0)
    allocations = count_calls(monkeypatch, device._driver, "allocate")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(40)))
    assert allocations == []


def test_release_and_acquire(device):
    graph, x, expected = layers(8)
    with ef.Arena(device) as arena:
        model, tensor = ef.load(graph, device, arena=arena), tensor_of(device, x, arena=arena)
        row, held = tensor.sub((1, 0), (1, 16)), arena.nbytes
        with tensor.map(), pytest.raises(ef.InputError, match="mapped"):
            arena.release()
        for _ in range(2):
            arena.release()
        assert arena.nbytes == 0
        for use in (lambda: model.run([x]), row.numpy):
            with pytest.raises(ef.InputError, match="released; call its acquire"):
                use()
        for _ in range(2):
            arena.acquire()
        assert arena.nbytes == held
        tensor.copy_from(x)
        assert_matches(row.numpy(), x[1:2])
        assert_matches(model.run([tensor])["y"], expected)
    for use in (lambda: model.run([x]), arena.acquire):
        with pytest.raises(ef.InputError, match="closed"):
            use()


def test_an_arena_is_for_one_device(device):
    arena = ef.Arena(device)
    with pytest.raises(ef.InputError, match="the arena is on"):
        ef.load(layers(8)[0], "reference", arena=arena)
    with pytest.raises(ef.InputError, match="the arena is on"):
        ef.device("reference").empty((1,), arena=arena)


def test_a_capped_device_gets_several_buffers(device):
    graph, x, expected = layers(64)
    arena = ef.Arena(altered(device, max_allocation=x.nbytes * 3 // 2))
    model = ef.load(graph, arena=arena)
    assert_matches(model.run([x])["y"], expected)
    (workspace,) = arena._workspaces.by_driver.values()
    assert len(workspace.buffers) == 3
    with pytest.raises(ef.DeviceError, match="at most"):
        ef.load(graph, altered(device, max_allocation=x.nbytes // 2))


def test_a_model_that_cannot_fit_allocates_nothing(device, monkeypatch):
    small = altered(device)
    monkeypatch.setattr(small._sharing, "free_bytes", lambda: 20 << 20)
    allocations = count_calls(monkeypatch, small._driver, "allocate")
    b = ef.Builder()
    b.output("y", b.input("x", (4096, 1)) * b.input("z", (1, 4096)))
    with pytest.raises(ef.DeviceError, match=r"needs 67,108,864 bytes.*at most 20,971,520"):
        ef.load(b.graph(), small)
    assert allocations == []
