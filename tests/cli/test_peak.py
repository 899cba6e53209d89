"""The kernels that measure a tensor core's peak, on a GPU that is only pretended."""

import re
from unittest.mock import MagicMock

import pytest

from edgefuse.cli.peak import PEAKS, measure_peak
from edgefuse.target import NAMED
from tests import gpus


@pytest.mark.parametrize(
    ("arithmetic", "depth"), [("mma.f16", 16), ("mma.tf32", 8), ("mma.s8", 32)]
)
def test_a_tensor_core_peak_counts_the_instructions_that_run(arithmetic, depth):
    driver = MagicMock(target=NAMED["h100"])
    driver.record.return_value.profile.return_value = [1.0]
    peak = measure_peak(driver, 1, {arithmetic})
    assert [key for key in peak if "tensor" in key] == [PEAKS[arithmetic].key]

    kernels = zip(driver.load.call_args_list, driver.record.call_args_list, strict=True)
    ((code, call),) = [
        (load.args[1][0], record.args[1][0])
        for load, record in kernels
        if "mma.sync" in load.args[1][0].source
    ]
    rounds = int(re.search(r"round\w* < (\d+)", code.source)[1])
    warps = call.grid[0] * code.block[0] // 32
    instructions = warps * rounds * code.source.count(f"m16n8k{depth}.")
    assert peak[PEAKS[arithmetic].key] == pytest.approx(2e-9 * instructions * 16 * 8 * depth)
    assert gpus.compile_with_nvrtc([code], driver.target).startswith(b"\x7fELF")
