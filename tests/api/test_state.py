"""`state=`. The answers are ONNX Runtime's, with the outputs fed back by hand."""

import pickle
from copy import copy as shallow_copy
from dataclasses import replace

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.api.inspection import profile, variables_of
from edgefuse.runtime.region import Region
from edgefuse.session.session import Session
from tests.backends import assert_matches
from tests.gpus import GPU_BACKENDS, driver_of
from tests.importers.onnx.builder import Graph, normal, session

HEADS, SIZE, CONTEXT = 2, 16, 40
WIDTH = HEADS * SIZE


class ByHand:
    def __init__(self, source, pairs, first):
        self.session, self.pairs, self.state = session(source), pairs, dict(first)

    def run(self, feeds):
        names = [y.name for y in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, {**feeds, **self.state}), strict=True))
        self.state = {x: results[y] for x, y in self.pairs.items()}
        return {name: y for name, y in results.items() if name not in self.pairs.values()}


def run_both(model, oracle, feeds, tolerance=1e-4):
    results, expected = model.run(feeds), oracle.run(feeds)
    assert list(results) == list(expected)
    for name, y in expected.items():
        assert_matches(results[name], y, tolerance)


def copy_notes(model):
    return [note for note in model.plan.notes if "copies" in note]


def is_in_place(model):
    """Whether the plan puts every next value in the memory of the present one."""
    tensors = model.plan.tensors[: 2 * len(variables_of(model)) + 8]
    parents = {x.parent for x in tensors if x.role == "state"}
    return {tensors[n].name for n in parents - {None}} >= set(variables_of(model))


class Decoder:
    """One layer of attention over a cache, as exporters spell it."""

    def __init__(self, kind, dtype=np.float32, batch=1):
        self.kind, self.dtype, self.batch, g = kind, dtype, batch, Graph()
        self.x = g.input(normal(1, 1, WIDTH).astype(dtype), ["batch", "tokens", WIDTH])
        empty = np.zeros((batch, HEADS, 0, SIZE), dtype)
        pasts = [g.input(empty, ["batch", HEADS, "past", SIZE]) for _ in "kv"]
        weights = [(normal(WIDTH, WIDTH, seed=n) / 4).astype(dtype) for n in range(3)]
        y, *presents = getattr(self, kind)(g, *(g.MatMul(self.x, w) for w in weights), *pasts)
        self.pairs, self.first = (
            dict(zip(pasts, presents, strict=True)),
            dict.fromkeys(pasts, empty),
        )
        self.source, self.y, self.length = g.file(y, *presents), y, 0

    def concat(self, g, q, k, v, past_key, past_value):
        q, k, v = (
            g.Transpose(g.Reshape(x, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3]) for x in (q, k, v)
        )
        k, v = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2)
        return g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))), v), k, v

    def grouped(self, g, q, k, v, past_key, past_value):
        self.mask = g.input(np.ones((1, 1), np.int64), ["batch", "total"])
        last = g.Cast(g.Sub(g.ReduceSum(self.mask, [1], keepdims=0), 1), to=6)
        total = g.Cast(g.Gather(g.Shape(self.mask), 1), to=6)
        angles = [f(normal(CONTEXT, SIZE // 2)).astype(self.dtype) for f in (np.cos, np.sin)]
        return g.microsoft(
            *("GroupQueryAttention", q, k, v, past_key, past_value, last, total, *angles),
            num_heads=HEADS,
            kv_num_heads=HEADS,
            do_rotary=1,
            outputs=3,
        )

    def load(self, backend, **options):
        model = ef.load(self.source, backend, state=self.pairs, **options)
        return model, ByHand(self.source, self.pairs, self.first)

    def feeds(self, tokens):
        self.length += tokens
        feeds = {self.x: normal(self.batch, tokens, WIDTH, seed=self.length).astype(self.dtype)}
        if self.kind == "grouped":
            feeds[self.mask] = np.ones((self.batch, self.length), np.int64)
        return feeds


@pytest.fixture(params=["concat", "grouped"])
def decoder(request):
    return Decoder(request.param)


def test_a_cache_grows_in_place(backend, decoder, monkeypatch):
    monkeypatch.setattr("edgefuse.session.state._LEAST_ROOM", 0)
    model, oracle = decoder.load(backend)
    assert [spec.name for spec in model.outputs] == [decoder.y]
    assert not decoder.pairs.keys() & {spec.name for spec in model.inputs}
    for tokens in (3, 1, 1, 1, 1, 9, 1):
        run_both(model, oracle, decoder.feeds(tokens))
    for name, kept in variables_of(model).items():
        assert_matches(kept, oracle.state[name], 1e-4)
    if backend != "reference":
        assert is_in_place(model) and len(model.plan.notes) == 1  # Only where it runs.


@pytest.mark.parametrize("kind", ["concat", "grouped"])
def test_a_cache_of_halves_grows_in_place(kind):
    decoder = Decoder(kind, np.float16)
    model, oracle = decoder.load("cpu")
    for tokens in (3, 1, 1):
        run_both(model, oracle, decoder.feeds(tokens), 1e-2)
    assert is_in_place(model)


def test_the_entries_of_a_batch_may_differ_in_length(kernel_backend):
    decoder = Decoder("grouped", batch=2)
    model, oracle = decoder.load(kernel_backend)
    run_both(model, oracle, decoder.feeds(4))
    for _ in range(3):
        feeds = decoder.feeds(1)
        feeds[decoder.mask][1, -2:] = 0
        run_both(model, oracle, feeds)


def test_reset_clone_pickle_and_profile(kernel_backend, decoder):
    model, oracle = decoder.load(kernel_backend)
    first = decoder.feeds(3)
    run_both(model, oracle, first)
    following = decoder.feeds(1)
    profile(model, following)
    copy, twin, expected = pickle.loads(pickle.dumps(model)), model.clone(), oracle.run(following)
    for each in (copy, model):
        assert_matches(each.run(following)[decoder.y], expected[decoder.y], 1e-4)
    model.reset()
    for each in (twin, model):
        run_both(each, ByHand(decoder.source, decoder.pairs, decoder.first), first)


@pytest.mark.every_backend
@pytest.mark.parametrize("gpu", GPU_BACKENDS)
def test_a_reset_leaves_nothing_in_memory_that_is_used_again(gpu, monkeypatch):
    driver_of(gpu)
    monkeypatch.setattr(Region, "array", None)  # As on a GPU with memory of its own.
    decoder = Decoder("grouped", batch=2)
    model, _ = decoder.load(gpu)
    places = []
    for spoiled in (True, False):
        decoder.length, oracle = 0, ByHand(decoder.source, decoder.pairs, decoder.first)
        if spoiled:
            feeds = decoder.feeds(9)
            model.run(feeds | {decoder.x: feeds[decoder.x] * np.nan})
        else:
            run_both(model, oracle, decoder.feeds(4))
            feeds = decoder.feeds(1)
            feeds[decoder.mask][1, -2:] = 0
            run_both(model, oracle, feeds)
            assert not any(np.isnan(x).any() for x in variables_of(model).values())
        places.append([x.memory for x in model._state.values.values()])
        model.reset()
    assert places[0] == places[1]


@pytest.mark.every_backend
@pytest.mark.parametrize("gpu", GPU_BACKENDS)
def test_a_step_is_sized_while_the_one_before_runs_on_a_gpu(gpu, decoder, monkeypatch):
    driver_of(gpu)
    model, oracle = decoder.load(gpu)
    bind, late = Session._bind, []
    monkeypatch.setattr(Session, "_bind", lambda *args: (late.append(step), bind(*args))[1])
    for step, tokens in enumerate((3, 1, 1, 1, 1, 1, 9, 1, 1, 1, 1)):  # noqa: B007
        run_both(model, oracle, decoder.feeds(tokens))
    assert late == [0, 1, 2, 6, 7, 8]  # A guess is right after two steps of one length.


@pytest.mark.every_backend
@pytest.mark.parametrize("gpu", GPU_BACKENDS)
def test_two_conversations_take_turns_on_launches_that_were_sized_for_the_other(gpu):
    driver_of(gpu)
    second = shallow_copy(first := Decoder("grouped"))
    model, oracle = first.load(gpu)
    twin, twins_oracle = model.clone(), ByHand(second.source, second.pairs, second.first)
    run_both(twin, twins_oracle, second.feeds(7))
    for turns in (4, 1, 1, 3):
        for _ in range(turns):
            run_both(model, oracle, first.feeds(1))
        for _ in range(turns):
            run_both(twin, twins_oracle, second.feeds(1))


@pytest.mark.every_backend
@pytest.mark.parametrize("gpu", GPU_BACKENDS)
def test_a_step_succeeds_though_the_one_guessed_after_it_would_not_fit(gpu, monkeypatch):
    driver = driver_of(gpu)
    monkeypatch.setattr(driver, "target", replace(driver.target, max_allocation=1 << 16))
    for name in ("_LEAST_ROOM", "_LEAST_ROOM_APART"):
        monkeypatch.setattr(f"edgefuse.session.state.{name}", 0)
    builder = ef.Builder()
    x, past = builder.input("x", ("new", 1), np.float32), builder.input("past", ("old", 1), "f")
    builder.output("present", ef.ops.concat([past, x], axis=0))
    wide = ef.ops.softmax(x * np.linspace(0, 1, 100, dtype="f"), axis=0)
    builder.output("y", ef.ops.matmul(wide, np.ones((100, 1), "f")))
    model = ef.load(builder.graph(), gpu, state={"past": "present"}, cache=False)
    for rows in (1, 2, 150):
        (y,) = model.run({"x": np.ones((rows, 1), "f")}).values()
        np.testing.assert_allclose(y, np.full((rows, 1), 100 / rows), rtol=1e-5)
    with pytest.raises(ef.DeviceError, match="at most"):
        model.run({"x": np.ones((298, 1), "f")})


def test_a_cached_model_keeps_its_state_in_place(decoder, tmp_path):
    decoder.load("cpu", cache=tmp_path)
    model, oracle = decoder.load("cpu", cache=tmp_path)
    for tokens in (2, 1):
        run_both(model, oracle, decoder.feeds(tokens))
    assert is_in_place(model)
    assert len(ef.load(decoder.source, "cpu", cache=tmp_path).outputs) == 3


def test_a_failed_run_changes_nothing(backend):
    decoder = Decoder("grouped")
    model, oracle = decoder.load(backend)
    run_both(model, oracle, decoder.feeds(CONTEXT - 2))
    kept, x = variables_of(model), normal(1, 5, WIDTH)
    # The first goes back two tokens, so it would write over them.
    with pytest.raises(ef.InputError, match=f"outside the context length of {CONTEXT} tokens"):
        model.run({decoder.x: x, decoder.mask: np.ones((1, CONTEXT + 1), np.int64)})
    with pytest.raises(ef.InputError, match="the memory given for it"):
        feeds = {decoder.x: x, decoder.mask: np.ones((1, 9), np.int64)}
        model.run(feeds, out={decoder.y: np.empty((1, 1, WIDTH), np.float32)})
    with pytest.raises(ef.Error, match=r"with shape \(1, 2, 38, 16\); reset\(\) clears it"):
        model.run({decoder.x: normal(2, 1, WIDTH), decoder.mask: np.ones((2, 39), np.int64)})
    for name, data in variables_of(model).items():
        np.testing.assert_array_equal(data, kept[name])
    run_both(model, oracle, decoder.feeds(1))


def fixed_cache(spelling, reads_old=False):
    g = Graph(opset=24 if spelling == "TensorScatter" else 21)
    cache, x, at = g.input(np.zeros((1, 6, 8), "f4")), g.input(normal(1, 1, 8)), g.input([0])
    if spelling == "TensorScatter":
        updated = g.TensorScatter(cache, x, at)
    elif spelling == "ScatterND":
        updated = g.ScatterND(cache, g.Reshape(g.Concat([0], at, axis=0), [1, 1, 2]), x)
    else:
        updated = g.ScatterElements(cache, g.Expand(at, [1, 1, 8]), x, axis=1)
    y = g.ReduceSum(g.Sub(updated, cache) if reads_old else g.Tanh(updated), [1])
    return g.file(y, updated), {cache: updated}, {cache: g.feeds[cache]}, x, at


@pytest.mark.parametrize(
    ("spelling", "reads_old"),
    [
        ("TensorScatter", False),
        ("ScatterND", False),
        ("ScatterElements", False),
        ("ScatterND", True),
    ],
)
def test_a_cache_of_fixed_length(kernel_backend, spelling, reads_old):
    source, pairs, first, x, at = fixed_cache(spelling, reads_old)
    model, oracle = ef.load(source, kernel_backend, state=pairs), ByHand(source, pairs, first)
    for n, position in enumerate((0, 5, 2, 5)):
        run_both(model, oracle, {x: normal(1, 1, 8, seed=n), at: np.array([position])})
        with pytest.raises(ef.InputError):
            model.run({x: normal(1, 1, 8, seed=9), at: np.array([6])})
    assert is_in_place(model) != reads_old
    assert ["old elements" in note for note in copy_notes(model)] == [True] * reads_old


def test_a_write_is_a_copy_if_a_later_check_reads_it():
    g = Graph()
    cache, x, at = g.input(np.zeros(4, np.int64)), g.input([0]), g.input([[0]])
    updated = g.ScatterND(cache, at, x)
    y = g.Gather(normal(5), g.ReduceSum(updated))
    model = ef.load(g.file(y, updated), "cpu", state={cache: updated})
    model.run({x: np.array([3]), at: np.array([[0]])})
    with pytest.raises(ef.InputError, match="out of range"):
        model.run({x: np.array([3]), at: np.array([[1]])})
    assert variables_of(model)[cache].tolist() == [3, 0, 0, 0]
    assert "could still fail" in copy_notes(model)[0]


def test_a_sliding_window_is_copied_and_the_plan_says_so(kernel_backend):
    g = Graph()
    past, x = g.input(np.zeros((0, 4), "f4"), [None, 4]), g.input(normal(1, 4), [None, 4])
    window = g.Slice(g.Concat(past, x, axis=0), [-5], [1 << 40], [0])
    source, pairs = g.file(g.ReduceSum(window, [0]), window), {past: window}
    model = ef.load(source, kernel_backend, state=pairs)
    oracle = ByHand(source, pairs, {past: g.feeds[past]})
    for n, rows in enumerate((1, 2, 0, 1, 3, 1)):
        run_both(model, oracle, {x: normal(rows, 4, seed=n)})
    assert "more than append" in copy_notes(model)[0]


def test_an_append_may_depend_on_the_past(kernel_backend):
    g = Graph()
    past, x = g.input(np.zeros((3, 0), "f4"), [3, None]), g.input(normal(3, 1))
    present = g.Concat(past, x, g.Add(x, g.ReduceSum(past, [1])), axis=1)
    source, pairs = g.file(g.Tanh(present), g.Neg(past), present), {past: present}
    model = ef.load(source, kernel_backend, state=pairs)
    oracle = ByHand(source, pairs, {past: g.feeds[past]})
    for n in range(4):
        run_both(model, oracle, {x: normal(3, 1, seed=n)})
    assert is_in_place(model)


def test_an_output_that_is_asked_for_stays_one():
    decoder = Decoder("concat")
    key = next(iter(decoder.pairs.values()))
    model, oracle = decoder.load("cpu", outputs=[key])
    for tokens in (2, 1):
        feeds = decoder.feeds(tokens)
        oracle.run(feeds)
        ((name, result),) = model.run(feeds).items()
        assert name == key
        assert_matches(result, next(iter(oracle.state.values())), 1e-4)
        result[...] = 0


@pytest.mark.parametrize("given", [None, "inputs", "all"])
def test_a_recurrent_model(backend, models, given):
    path, pairs, rate = models / "silero_vad.onnx", {"state": "stateN"}, np.array(16000)
    shapes = {None: {}, "inputs": {"input": (2, 576)}}.get(given)
    shapes = {"input": (2, 576), "state": (2, 2, 128)} if shapes is None else shapes
    if given and backend not in ("cpu", "reference"):
        pytest.skip("the first shape does not depend on the backend")
    model = ef.load(path, backend, state=pairs, shapes=shapes)
    oracle = ByHand(str(path), pairs, {"state": np.zeros((2, 2, 128), np.float32)})
    for n in range(3):
        run_both(model, oracle, {"input": normal(2, 576, seed=n) / 4, "sr": rate})


def renamed(names):
    """A file that adds one to each input of `names`, to give its output."""
    g = Graph()
    model = g.model(*(g.Add(g.input(normal(2)), 1.0) for _ in names))
    for node, x, y, (before, after) in zip(
        model.graph.node, model.graph.input, model.graph.output, names.items(), strict=True
    ):
        node.input[0] = x.name = before
        node.output[0] = y.name = after
    return model.SerializeToString()


def test_auto_pairs_the_names_that_exporters_use():
    caches = {
        "past_key_values.0.key": "present.0.key",
        "past_key_values.1.decoder.value": "present.1.decoder.value",
        "past_key_values.2.key": "present_key_values.2.key",
        "past_key_self_0": "present_key_self_0",
        "past_3": "present_3",
    }
    others = {
        "past_key_values.0.encoder.key": "present.0.encoder.key",
        "past_key_cross_0": "present_key_cross_0",
        "pasta": "presenta",
    }
    module = ef.compile(renamed(caches | others), state="auto", cache=False)
    assert [spec.name for spec in module.inputs] == list(others)
    assert [spec.name for spec in module.outputs] == list(others.values())


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("auto", "found no key-value cache"),
        ("yes", 'must be "auto" or a dict'),
        ({"a": 1}, 'must be "auto" or a dict'),
        ({"b": "a"}, 'no input "b"; it has "a"'),
        ({"a": "a"}, 'no output "a"; it has "b"'),
    ],
)
def test_bad_pairs_are_refused(state, cause):
    with pytest.raises(ef.InputError, match=cause):
        ef.load(renamed({"a": "b"}), "cpu", state=state)


def test_an_output_must_fit_its_input():
    g = Graph()
    x = g.input(normal(2, 3))
    longer, whole = g.Concat(x, x, axis=0), g.Cast(x, to=6)
    for y in (longer, whole):
        with pytest.raises(ef.Error, match="cannot feed input"):
            ef.load(g.file(y), "cpu", state={x: y})


def test_state_cannot_be_fed():
    model = ef.load(renamed({"a": "b", "c": "d"}), "cpu", state={"a": "b"})
    with pytest.raises(ef.InputError, match='"a" is state'):
        model.run({"a": normal(2), "c": normal(2)})


def test_a_sketch_feeds_itself():
    g = ef.Builder()
    total = g.input("total", (2,), "float32") + g.input("x", (2,), "float32")
    g.output("next", total)
    g.output("y", total * 2)
    model = ef.load(g.graph(), "cpu", state={"total": "next"})
    results = [model.run([np.ones(2, np.float32)])["y"].tolist() for _ in range(3)]
    assert results == [[2, 2], [4, 4], [6, 6]]
