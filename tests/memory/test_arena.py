import numpy as np

from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_model
from edgefuse.memory.arena import ArenaLayout
from edgefuse.native.formulas import Formulas
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests.graphs import FunctionFile, noise


def test_offsets_that_are_kept_are_those_that_would_be_computed():
    def weighted(x):
        return x * ops.reduce("max", ops.softmax(x) - ops.reduce("min", x, [1]), [0])

    file, target = FunctionFile(weighted, [noise(4, 9)], [("rows", "length")]), NAMED["h100"]
    (stage,) = compile_model(file, [target], Options()).schedule.stages
    formulas = Formulas(stage.work.symbols)
    arena, registers, tops = ArenaLayout(stage.work, target, formulas), None, []
    later = formulas.register(stage.work.symbols[0] * stage.work.symbols[1] + 7)
    walk = abs(np.random.default_rng(0).integers(-9, 10, (300, 2)).cumsum(0))
    for symbols in walk.tolist():
        registers = arena.registers_at(symbols, registers)
        np.testing.assert_array_equal(registers, formulas.at(symbols))
        assert registers[later.number] == symbols[0] * symbols[1] + 7
        tops += arena.buffers(registers)
    assert 3 < len(set(tops)) < 100
