"""One value that is bound as a cache's past and its present. ONNX Runtime does the same."""

import numpy as np
import onnxruntime
import pytest

from edgefuse.compat import onnxruntime as ours
from edgefuse.compat.onnxruntime._providers import BACKENDS
from tests.api.test_state import CONTEXT, HEADS, SIZE, Decoder, fixed_cache, is_in_place
from tests.backends import assert_matches
from tests.importers.onnx.builder import normal


@pytest.fixture(autouse=True)
def every_size(monkeypatch):
    monkeypatch.setattr("edgefuse.compat.onnxruntime._caches._WORTH_COMPILING", 1)


class Bound:
    def __init__(self, ort, source, pairs, shape, backend="cpu"):
        provider = next(name for name, each in BACKENDS.items() if each == backend)
        self.session = ort.InferenceSession(source, providers=[provider])
        self.binding, self.values = self.session.io_binding(), []
        self.binding.bind_output(self.session.get_outputs()[0].name)
        for past, present in pairs.items():
            self.values.append(ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, "f4"), backend))
            self.binding.bind_ortvalue_input(past, self.values[-1])
            self.binding.bind_ortvalue_output(present, self.values[-1])

    def run(self, feeds):
        self.binding.bind_output(self.session.get_outputs()[0].name)  # Its shape may change.
        for name, x in feeds.items():
            self.binding.bind_cpu_input(name, x)
        self.session.run_with_iobinding(self.binding)
        return [self.binding.copy_outputs_to_cpu()[0], *(x.numpy() for x in self.values)]


def test_a_decoder_writes_only_its_new_tokens(kernel_backend):
    decoder = Decoder("grouped")
    arguments = decoder.source, decoder.pairs, (1, HEADS, CONTEXT // 2, SIZE)
    bound, oracle = Bound(ours, *arguments, kernel_backend), Bound(onnxruntime, *arguments)
    for tokens in (5, 1, 1, 1):
        feeds = decoder.feeds(tokens)
        for pair in zip(bound.run(feeds), oracle.run(feeds), strict=True):
            assert_matches(*pair)
        for value in (bound.values[0], oracle.values[0]):  # The value is the cache, and no copy.
            value.update_inplace(value.numpy() * 2)
    assert is_in_place(bound.binding._caches._model)

    before = bound.values[0].numpy().copy()
    with pytest.raises(RuntimeError, match="do not fit a cache of 20"):
        bound.run(decoder.feeds(CONTEXT // 2))
    np.testing.assert_array_equal(bound.values[0].numpy(), before)


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_scatter_is_in_place_unless_the_model_needs_the_old_elements(kernel_backend, reads_old):
    source, pairs, first, x, at = fixed_cache("ScatterND", reads_old)
    ((past, cache),) = first.items()
    bound = Bound(ours, source, pairs, cache.shape, kernel_backend)
    oracle = onnxruntime.InferenceSession(source)
    for n, position in enumerate((0, 5, 2, 5)):
        feeds = {x: normal(1, 1, 8, seed=n), at: np.array([position])}
        y, cache = oracle.run(None, {**feeds, past: cache})
        for pair in zip(bound.run(feeds), (y, cache), strict=True):
            assert_matches(*pair)
    assert (bound.binding._caches._model is None) == reads_old


def test_a_cache_may_be_bound_by_its_address(kernel_backend):
    """As a program does whose tensors are PyTorch's."""
    if kernel_backend in ("opencl", "vulkan"):
        pytest.skip(f"{kernel_backend} memory has no addresses")
    source, pairs, first, x, at = fixed_cache("ScatterND")
    ((past, cache),) = first.items()
    bound = Bound(ours, source, pairs, cache.shape, kernel_backend)
    place = kernel_backend, 0, np.float32, cache.shape, bound.values[0].data_ptr()
    for position in (4, 1):
        bound.binding.bind_input(past, *place)
        bound.binding.bind_output(pairs[past], *place)
        cache[:, position] = row = normal(1, 1, 8, seed=position)
        assert_matches(bound.run({x: row, at: np.array([position])})[1], cache)
    assert is_in_place(bound.binding._caches._model)
