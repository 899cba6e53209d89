"""Equal kernels are printed once."""

import numpy as np

from edgefuse import operators as ops
from edgefuse.compiler import assembly
from edgefuse.dtypes import F32
from edgefuse.printers import print_kernel
from tests.graphs import run_function


def test_equal_kernels_of_any_stage_are_printed_once(monkeypatch):
    def function(x):
        for factor in (3, 3, 5, 3):
            (x,) = ops.host("identity", lambda y: [y], [x * factor], [(x.shape, F32)])
        return x

    def counted(kernel, target):
        printed.append(kernel)
        return print_kernel(kernel, target)

    printed, x = [], np.arange(40, dtype=np.float32)
    monkeypatch.setattr(assembly, "print_kernel", counted)
    np.testing.assert_array_equal(run_function(function, [x], "cpu")[0], x * 135)
    assert len(printed) == 2
