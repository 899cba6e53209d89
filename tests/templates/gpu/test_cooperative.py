"""Vulkan's cooperative matrices. lavapipe has none of the templates' shapes, so what stands in for
PTX is held to the simulation of that."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.dtypes import F32, I32
from edgefuse.kernel import ir, substitutes
from edgefuse.kernel.builder import Builder
from edgefuse.options import Options
from edgefuse.printers.spirv import assemble
from edgefuse.printers.spirv.subgroups import WORD_ORDER
from edgefuse.runtime.vulkan import matrices
from edgefuse.target import NAMED, gpus
from edgefuse.templates.gpu import instructions
from tests.gpus import driver_of, kernel_of, run_code
from tests.graphs import graph_of
from tests.templates.gpu import cases, simulation

SHAPES = gpus.MMA_FLOAT16, gpus.MMA_INT8
NVIDIA = replace(NAMED["vulkan-desktop"], matrix_shapes=SHAPES, has_shuffles=True)


def simulate(kernel, arrays):
    target = replace(NAMED["h100"], dialect="opencl", overlaps_launches=False)
    run_code(driver_of("opencl"), simulation.printed(kernel, target), kernel.parameters, arrays)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_trial_of_a_driver_expects_what_ptx_does(shape):
    words, before, expected = matrices.dealt_out(shape)
    simulate(matrices.trial_kernel(shape, before), [words, before, found := np.zeros_like(before)])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("shape", "first", "last"),
    [
        (gpus.MMA_FLOAT16, [-155, -283, -72, 122], [-64, -149, -135, 4]),
        (gpus.MMA_INT8, [-11, 63, -57, -2], [-341, -28, -102, 72]),
    ],
)
def test_the_order_of_words_explains_what_a_driver_gave(shape, first, last):
    """Two work-items' sums on an H200 with driver 580, which had the words in PTX's order."""
    words, before, _ = matrices.dealt_out(shape)
    as_read, found = words[:, np.argsort(WORD_ORDER)], np.zeros_like(before)
    simulate(matrices.trial_kernel(shape, before), [as_read, before, found])
    assert found[[0, -1]].tolist() == [first, last]


def test_matrices_are_loaded_as_ptx_does_it():
    builder, item = Builder(), ir.item_id(0, 64)
    data, out = ir.Buffer("data", F32), ir.Buffer("out", I32, writable=True)
    local = builder.array("rows", F32, 256, "local")
    builder.store(local, item * 4 + E.lane(4), ir.load(data, item * 4 + E.lane(4)))
    builder.barrier()
    for n in (0, 1):
        words = instructions.load_matrices(builder, local, item * 7 % 64 * 4, transposed=bool(n))
        builder.store(out, n * 256 + item * 4 + E.lane(4), words)
    kernel, results = kernel_of(builder, (data, out), 64), np.zeros((2, 512), np.int32)
    lowered = replace(kernel, body=substitutes.for_instructions(kernel.body, 64))
    for form, found in zip((kernel, lowered), results, strict=True):
        simulate(form, [np.arange(512, dtype=np.uint16), found])
    assert lowered != kernel and len(np.unique(results[0, :256])) == 256
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ["residual", "uint8", "self-attention"])
def test_the_templates_print_with_matrices(name):
    program = compile_graph(graph_of(*cases.CASES[name]), NVIDIA, Options(precision="fp16"))
    assert any("OpCooperativeMatrixMulAddKHR" in code.source for code in program.codes)
    binaries = [assemble(code.source) for code in program.codes]
    if not shutil.which("spirv-val"):
        pytest.skip("spirv-tools is not installed")
    for binary in binaries:
        command = ["spirv-val", "--target-env", "vulkan1.1", "-"]
        complaint = subprocess.run(command, input=binary, capture_output=True).stderr.decode()
        if "Invalid capability operand: 6022" in complaint:
            pytest.skip("this spirv-val is older than cooperative matrices")
        assert not complaint
