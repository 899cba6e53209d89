"""The bounds that memory is reserved for, and the formulas in C."""

import ctypes
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.c_program import STRICT
from edgefuse import expr as E
from edgefuse.compiler.c_library.bounds import Bounds
from edgefuse.compiler.c_library.opencl import evaluator
from edgefuse.native.formulas import Formulas, Op
from tests.c_library.conftest import require_tools
from tests.native.test_formulas import SIZES, VALUES, A, B, seeded

LOW, HIGH = (E.var(name, bounds=(-1000, 1000)) for name in ("low", "high"))


@seeded
@given(SIZES, VALUES, st.lists(VALUES, min_size=3, max_size=3).map(sorted))
def test_no_size_passes_its_bound(x, a, ends):
    most = Bounds({B: (LOW, HIGH)}).most(x)
    bound = E.evaluate_size(most, {A: a, LOW: ends[0], HIGH: ends[2]})
    assert all(E.evaluate_size(x, {A: a, B: b}) <= bound for b in ends)


def test_bounds_are_tight_for_usual_sizes():
    n, count, limit = (E.var(name, bounds=(0, E.LARGEST_SYMBOL)) for name in ("n", "c", "limit"))
    bounds = Bounds({count: (E.ZERO, limit)})
    sizes = n - count // 2, 4 * n * count, (count + 7) // 8 * 8, E.minimum(count, n)
    assert [E.evaluate_size(bounds.most(x), {n: 50, limit: 9}) for x in sizes] == [50, 1800, 16, 9]


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    require_tools("cc")
    library = tmp_path_factory.mktemp("formulas") / "formulas.so"
    includes = "".join(f"#include <{name}.h>\n" for name in ("math", "stdint", "string"))
    text = includes + evaluator().replace("static void evaluate", "void evaluate")
    command = ["cc", *STRICT, "-O2", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", library]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(library).evaluate


WORDS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63 - 1, -1, 0, 1, 5])
REALS = st.floats(allow_nan=False).map(lambda x: int(np.float64(x).view(np.int64)))


@seeded
@given(st.lists(WORDS | REALS, min_size=3, max_size=3), st.lists(st.integers(0, 3000), max_size=6))
def test_c_evaluates_as_the_native_code_does(in_c, values, lengths):
    formulas, ranges = Formulas(), []
    operands = formulas.cells(values)
    results = [formulas.apply(op, *operands) for op in Op if op < Op.FIRST_FIT]
    results.append(
        formulas.coarsened(formulas.apply(Op.MAX, operands[0], formulas.constant(0)), 16)
    )
    for n, length in enumerate(map(formulas.constant, lengths)):
        results.append(start := formulas.first_fit(length, ranges[n % 2 :: 2], 3072))
        ranges.append((start, formulas.apply(Op.ADD, start, length)))
    words, registers = np.array(formulas.words, np.int64), formulas.blank()
    in_c(words.ctypes, registers.ctypes, ctypes.c_int64(0), ctypes.c_int64(len(words)))
    expected = formulas.at([])
    for op, (n,) in enumerate(results):
        are_nan = (
            Op.REAL_ADD <= op <= Op.SINGLE
            and np.isnan([x.view("f8")[n] for x in (registers, expected)]).all()
        )
        assert are_nan or registers[n] == expected[n], op
