"""Products with block-quantized weights, as each family of GPUs computes them."""

import re

import pytest

from edgefuse.compiler.pipeline import compile_graph
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests import gpus
from tests.backends import assert_matches
from tests.graphs import graph_of, load_function, noise
from tests.templates.gpu.cases import BLOCKS, block_product, gated_layer


def check(case, backend, sizes, tolerance=2e-5, **options):
    model, reference = (
        load_function(case.function, case.feeds(sizes[0]), each, declared=case.shapes, **options)
        for each in (backend, "reference")
    )
    for feeds in map(case.feeds, sizes):
        assert_matches(model.run(feeds)["y0"], reference.run(feeds)["y0"], tolerance)


@pytest.mark.parametrize("backend", gpus.GPU_BACKENDS)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_form(backend, name):
    case, is_gpu = BLOCKS[name], gpus.driver_of(backend).kind == "gpu"
    check(case, backend, [*case.small, *case.large * is_gpu])
    if is_gpu:
        check(case, backend, [*case.small, *case.large], 5e-3, precision="fp16")


def buffers_read(source):
    return set(re.findall(r"\b([a-z]+)\d+(?:\[| \+ )", source))


def test_a_decoding_step_takes_two_launches_for_a_gated_layer():
    graph = graph_of(lambda x: gated_layer(x, rounds_input=True), [noise(1, 96)])
    program = compile_graph(graph, NAMED["h100"], Options())
    assert [group.name for group in program.groups] == ["block_gemv", "block_gemv"]
    for code in program.codes:
        before, _, after = code.source.partition("{")[2].partition("griddepcontrol.wait")
        assert buffers_read(before) >= {"codes", "scales"}
        assert "in" in buffers_read(after) - buffers_read(before)
        assert buffers_read(after).isdisjoint({"codes", "scales"})
    assert gpus.compile_with_nvrtc(program.codes, NAMED["h100"]).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["h100", "mali-g610"])
def test_weights_stay_packed_for_many_rows(name):
    graph = graph_of(lambda x: block_product(x, 512), [noise(300, 512)])
    program = compile_graph(graph, NAMED[name], Options())
    others = [x for n, x in enumerate(program.tensors) if n not in program.inputs + program.outputs]
    in_memory = sum(x.nbytes.value for x in others if x.role != "virtual")
    assert in_memory <= 512 * 512 * 5 // 8 + 300 * 512 * 9 // 8
    assert ("m16n8k32" in program.codes[-1].source) == (name == "h100")
