"""Each family's costs steer its tiles, and the fitting script can learn a device's."""

from dataclasses import replace

from benchmarks import fit_costs
from edgefuse.dtypes import F32
from edgefuse.target import NAMED, costs, gpus
from edgefuse.templates.gpu import ranking, tiles
from edgefuse.templates.gpu.arithmetic import MMA_F16, Arithmetic

FMA = Arithmetic("fma", F32, F32)


def test_a_mali_tile_never_plans_for_more_registers_than_there_are():
    mali = NAMED["mali-g610"]

    def largest(problem):
        return max(t.item_rows * t.item_columns for t in tiles.candidates(problem, mali))

    plain = tiles.Problem(FMA, 1, 3136, 128, 32)
    assert largest(plain) == 16
    assert largest(replace(plain, loads=4, windowed=True)) == 8


def test_nvidias_opencl_gets_no_uneven_tile_without_stages():
    problem = tiles.Problem(MMA_F16, 1, 32 * 14 * 14, 256, 288, windowed=True, copies=True)
    plain = replace(gpus.with_ptx(gpus.DESKTOP, 90), compute_units=132, local_memory_bytes=48 << 10)
    before, after = (
        ranking.ranked(problem, replace(plain, costs=each))[0]
        for each in (plain.costs, costs.for_nvidia_opencl(plain.costs))
    )
    assert before.is_uneven and not before.stages
    assert after.stages or not after.is_uneven


def test_the_fit_learns_a_device_that_the_present_costs_misjudge():
    target = NAMED["opencl-desktop"]
    true = fit_costs.with_costs(target, replace(target.costs.tiles, load=60, bandwidth=2))
    sizes = [(196, 384, 16), (196, 64, 96), (3136, 24, 36), (49, 160, 240)]
    times = {
        problem: {
            tile: 3e-6 + 1e-9 * ranking.cycles(problem, tile, true)
            for tile in fit_costs.sample(problem, target, 32)
        }
        for problem in (tiles.Problem(FMA, 1, *size) for size in sizes)
    }
    fitted = fit_costs.with_costs(target, fit_costs.fit(times, target))
    assert max(fit_costs.slowdowns(times, target)) > 1.2
    assert max(fit_costs.slowdowns(times, fitted)) < 1.05
