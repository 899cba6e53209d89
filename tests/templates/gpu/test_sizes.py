"""One program serves every size: a typical size steers its tiles, and never its accuracy or the
order of its time."""

import re

import numpy as np
import onnx
import pytest

import edgefuse as ef
from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_model
from edgefuse.compiler.plan import describe
from edgefuse.compiler.sizes import extents_by_key, holds_at, sizes_at
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests.gpus import GPU_BACKENDS, driver_of
from tests.graphs import FunctionFile, load_function, noise
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import simulating


class General:
    """A case's program for a GPU that need not be here."""

    def __init__(self, name, target="h100", precision="fp32"):
        self.case = case = cases.RESIZED[name]
        file = FunctionFile(case.function, case.feeds(case.small[0]), case.shapes)
        self.schedule = compile_model(file, [NAMED[target]], Options(precision)).schedule
        (self.program,) = [stage.work for stage in self.schedule.stages]

    def running(self, sizes):
        """The code of each launch that runs at these sizes, with its work-items."""
        extents = extents_by_key(x.shape for x in self.case.feeds(sizes))
        assert holds_at(self.schedule, extents)
        values = sizes_at(self.schedule, extents)
        return [
            (code, groups * code.block[0])
            for launch in self.program.steps
            if (groups := E.evaluate_size(launch.grid[0], values))
            for code in [self.program.codes[launch.code]]
        ]

    def names(self, sizes):
        names = [code.name.rpartition("_")[0] for code, _ in self.running(sizes)]
        return [name for name in names if name != "map"]


@pytest.mark.parametrize(("precision", "counts"), [("fp32", (1, 64, 8000)), ("fp16", (1, 8000))])
def test_one_row_and_many_get_their_own_tiles_over_one_packing(precision, counts):
    general = General("tokens", precision=precision)
    assert len({code for rows in counts for code, _ in general.running(rows)}) == len(counts)
    (weights,) = general.program.constants.values()
    assert weights.nbytes < 1.1 * 768 * 520 * 4


@pytest.mark.parametrize("target", ["h100", "mali-g610"])
@pytest.mark.parametrize("name", ["classifier", "tokens"])
def test_each_size_runs_exactly_one_tile(name, target):
    general = General(name, target)
    edges = [2**n + step for n in range(1, 13) for step in (-1, 0, 1)]
    assert {len(general.running(rows)) for rows in edges} == {1}
    assert not general.running(0)


def test_the_arithmetic_does_not_follow_the_typical_rows():
    assert all(
        "mma." in code.source for code in General("classifier", "h100", "fp16").program.codes
    )


def test_a_few_long_sums_are_split_among_a_whole_work_group():
    ((code, _),) = General("batched").running((1, 100_001, 2, 3))
    assert "256 slices" in code.source


@pytest.mark.parametrize("target", ["h100", "mali-g610"])
@pytest.mark.parametrize("name", ["softmax", "sum", "instance norm"])
def test_one_long_row_fills_the_device(name, target):
    general, device = General(name, target), NAMED[target]
    assert len(general.running((1, 100))) == 1
    (_, items), *_ = general.running((1, 1_000_000))
    assert items >= min(8192, device.compute_units * device.busy_items // 2)


def test_all_the_candidates_for_tuning_write_the_same_tensors():
    file = FunctionFile(ops.softmax, [noise(1, 1)], [("length", 16_384)])
    modules = [compile_model(file, [NAMED["h100"]], Options(), choices={0: (n,)}) for n in range(4)]
    programs = [module.schedule.stages[0].work for module in modules]
    assert len({program.codes for program in programs}) > 1
    assert len({program.groups[0].writes for program in programs}) == 1


@pytest.mark.parametrize(("length", "merges"), [(1, 0), (128, 0), (129, 1), (100_000, 3)])
def test_a_sort_merges_as_often_as_its_length_needs(length, merges):
    assert General("top").names((1, length)) == ["rank_sort", *["merge_runs"] * merges]


@pytest.mark.parametrize("target", ["h100", "opencl-desktop", "mali-g610"])
def test_attention_is_one_launch_unless_a_few_queries_have_many_keys(target):
    general = General("attention", target)
    for sizes in ((64, 1), (64, 64), (5000, 5), (5000, 5000)):
        assert general.names(sizes) == ["attention"]
    assert general.names((5000, 1)) == ["attention", "attention_merge"]


def test_the_grids_of_a_decoding_step_seldom_change():
    general = General("decoder attention")
    launches = {
        tuple(x for x in general.running((1, keys, 1)) if "attention" in x[0].name)
        for keys in range(1, 3000, 7)
    }
    assert len(launches) == 2


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("target", "precision"),
    [("h100", "fp16"), ("opencl-desktop", "fp32"), ("mali-g610", "fp32"), ("rusticl", "fp16")],
)
def test_the_arena_for_attention_is_linear_in_the_length(target, precision, fixed):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 23]>
        twice (float[1, 8, tokens, 64] q, float[1, 2, tokens, 64] k, float[1, 2, tokens, 64] v)
            => (float[1, 8, tokens, 64] y) {
            first = Attention<is_causal = 1>(q, k, v)
            y = Attention(first, k, v)
        }
    """).SerializeToString()

    def arena(tokens):
        shapes = {name: (1, 8 if name == "q" else 2, tokens, 64) for name in "qkv"}
        module = ef.compile(model, target, precision=precision, shapes=shapes if fixed else None)
        sizes = sizes_at(module.schedule, extents_by_key(shapes.values()))
        return describe(module.schedule, module.targets, ["y"], sizes, ()).arena_bytes

    first = 8 * 4096 * 64 * 4  # The scores would be 64 times as large.
    assert first // 2 <= arena(4096) <= 1.1 * first
    assert arena(8192) <= 2 * arena(4096)


@pytest.fixture(params=[*GPU_BACKENDS, "mali-g610"])
def gpu(request):
    """Each GPU backend, and a phone's kernels on the OpenCL device at hand."""
    if request.param in GPU_BACKENDS:
        yield driver_of(request.param)
    else:
        driver = driver_of("opencl")
        with simulating(NAMED[request.param]):
            yield driver


def test_the_mean_of_a_4k_image_is_accurate_after_small_ones(gpu):
    images = [noise(1, 1, *sides) + 200 for sides in ((16, 16), (20, 24), (2160, 3840))]
    model = load_function(
        lambda x: ops.mean(x, [2, 3]), images[:1], gpu, declared=[(1, 1, "h", "w")]
    )
    for image in images:
        np.testing.assert_allclose(model.run([image])["y0"], image.mean(dtype=float), rtol=1e-5)


def test_the_top_of_a_long_row_is_right_after_short_ones(gpu):
    rows = [np.rint(noise(1, length) * 99) for length in (100, 200, 100_000)]
    model = load_function(
        lambda x: ops.argsort(x, 1, descending=True, count=50), rows[:1], gpu, declared=[(1, "n")]
    )
    for row in rows:
        expected = np.argsort(-row, kind="stable")[:, :50]
        np.testing.assert_array_equal(model.run([row])["y0"], expected)


def unawaited_lines(source):
    """Those that may reach a buffer before a wait for the kernel before, and the end if it may."""
    parameters, _, body = source.partition("\nvoid ")[2].partition(") {\n")
    names = "|".join(set(re.findall(r"(\w+)(?:,|$)", parameters, re.MULTILINE)) - {"sizes"})
    waited, found = None, []
    for line in (line for line in body.splitlines() if "prefetch" not in line):
        depth = len(line) - len(line.lstrip())
        if waited is not None and 0 < depth < waited:
            waited = None
        if waited is None and "griddepcontrol.wait" in line:
            waited = depth
        elif waited is None and (not depth or re.search(rf"\b({names})( \+|\[)", line)):
            found.append(line)
    return found


@pytest.mark.parametrize("name", ["decoder attention", "sort", "softmax", "pool", "running sum"])
def test_a_kernel_that_starts_early_waits_before_it_reads_and_before_it_ends(name):
    for code in General(name).program.codes:
        assert unawaited_lines(code.source) == []
        assert len(unawaited_lines(code.source.replace("griddepcontrol", ""))) > 2


def test_a_decoding_step_asks_for_its_cache_before_it_waits():
    for keys in (30, 2000):
        running = General("decoder attention").running((1, keys, 1))
        code = next(code for code, _ in running if code.name.startswith("attention"))
        before = code.source.partition("griddepcontrol")[0]
        assert len(set(re.findall(r'if .*prefetch.*"l"\((\w+)', before))) == 2
