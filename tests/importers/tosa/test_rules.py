"""Files that are damaged, too new, or against the specification get a ModelError."""

import re

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.importers.tosa import OPERATORS, schema
from tests.arm import arm_tools
from tests.graphs import noise
from tests.importers.tosa.builder import BlockBuilder


def ints(b, *shape, dtype=np.int32):
    return b.input(noise(*shape, dtype=dtype))


def pool(b, shape, **changes):
    options = {"kernel": (2, 2), "stride": (2, 2), "pad": (0, 0, 0, 0), "nan_mode": "PROPAGATE"}
    return b.op("MAX_POOL2D", [b.input(noise(1, 4, 4, 1))], shape=shape, **options | changes)


def rescale(b, shift=30, zero=0, multiplier="INT32", **changes):
    factors = [b.const([1], multiplier), b.const([shift], "INT8")]
    inputs = [ints(b, 2), *factors, b.const([zero], "INT32"), b.const([0], "INT8")]
    return b.op(
        "RESCALE", inputs, "INT8", **{"scale32": True, "rounding_mode": "DOUBLE_ROUND"} | changes
    )


def cycle(b):
    x, y = b.declare("INT32", (1,)), b.declare("INT32", (1,))
    b.add("ABS", [x], [y])
    return b.add("ABS", [y], [x])[0]


def branch(b, name):
    return b.op("COND_IF", [b.input(True)], then_graph=name, else_graph=name)


BROKEN = {
    r"does not allow \(INT8, INT8\)": lambda b: b.op("ADD", [ints(b, 2, dtype=np.int8)] * 2),
    "must have one rank": lambda b: b.op("ADD", [ints(b, 2, 2), ints(b, 2)]),
    "do not broadcast": lambda b: b.op("ADD", [ints(b, 3), ints(b, 2)]),
    "is declared as": lambda b: b.op("ABS", [ints(b, 3)], shape=(4,)),
    "axis -1": lambda b: b.op("REVERSE", [ints(b, 3)], axis=-1),
    "not a permutation": lambda b: b.op("TRANSPOSE", [ints(b, 2, 2)], perms=(0, 0)),
    "cannot reshape": lambda b: b.op("RESHAPE", [ints(b, 3), b.const([4], "SHAPE")], shape=(4,)),
    "must divide": lambda b: pool(b, (1, 1, 1, 1), stride=(3, 3)),
    "less than the kernel": lambda b: pool(b, (1, 3, 3, 1), pad=(2, 0, 2, 0)),
    "from 2 to 62": lambda b: rescale(b, shift=1),
    "input_zp must be 0": lambda b: rescale(b, zero=1),
    "needs scale32": lambda b: rescale(b, multiplier="INT16", scale32=False),
    "7 axes": lambda b: b.op("ABS", [ints(b, *[1] * 7)]),
    "at least 1": lambda b: b.op("ABS", [ints(b, 0)]),
    "need 16 bytes": lambda b: b.add("CONST", [], [b.declare("INT32", (4,), b"1234")])[0],
    "nothing gives": lambda b: b.op("ABS", [b.declare("INT32", (1,))]),
    "a value twice": lambda b: b.add("ABS", [ints(b, 1)], [ints(b, 1)])[0],
    "form a cycle": cycle,
    "no block called": lambda b: branch(b, "absent"),
    "call themselves": lambda b: branch(b, "main"),
    "lacks: ARGMIN": lambda b: b.op("ARGMIN", [b.input(noise(3))], "INT32", ()),
    "INT64, which TOSA 1.0 lacks": lambda b: b.op("CAST", [ints(b, 1)], "INT64"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_graph(message):
    b = BlockBuilder()
    with pytest.raises(ef.ModelError, match=message):
        ef.load(b.build(BROKEN[message](b)), "reference")


def test_versions():
    b = BlockBuilder()
    y = b.op("ABS", [b.input(np.int32([-2]))])
    assert ef.load(b.build(y, version=(1, 1)), "reference").run(b.feeds)[y] == 2
    for version in ((0, 80), (1, 2), (2, 0)):
        with pytest.raises(ef.ModelError, match="TOSA version"):
            ef.load(b.build(y, version=version), "reference")


def test_an_index_out_of_range_fails_the_run(backend):
    b = BlockBuilder()
    y = b.op("GATHER", [ints(b, 1, 3, 2), b.input(np.int32([[0, 3]]))], shape=(1, 2, 2))
    with pytest.raises(ef.InputError, match="out of range"):
        ef.load(b.build(y), backend).run(b.feeds)


def test_damaged_files_load_or_get_a_model_error():
    b = BlockBuilder()
    data, rng = b.build(rescale(b), pool(b, (1, 2, 2, 1))), np.random.default_rng(0)
    for size in range(8, len(data) - 8, 7):
        with pytest.raises(ef.ModelError):
            ef.load(data[:size], "reference")
    refused = 0
    for position in range(8, len(data), 2):
        damaged = bytearray(data)
        damaged[position] = rng.integers(256)
        try:
            ef.load(bytes(damaged), "reference", cache=False)
        except ef.ModelError:
            refused += 1
    assert refused > len(data) // 4


def test_every_operator_of_version_one_is_there():
    assert set(OPERATORS) == set(schema.OPERATOR_NAMES[1:76])


def test_field_tables_agree_with_arms_schema():
    text = re.sub(r"//.*", "", (arm_tools().native / "tosa.fbs").read_text())
    bodies = dict(re.findall(r"(?:table|enum|union) (\w+)[^{]*\{([^}]*)\}", text))

    def members(name):
        return re.findall(r"[A-Za-z]\w*", bodies[name])

    enums = {"op": "Op", "type": "DType", "mode": "ResizeMode", "rounding_mode": "RoundingMode"}
    for field, name in {**enums, "nan_mode": "NanPropagationMode"}.items():
        assert schema.ENUMS[field] == members(name)[: len(schema.ENUMS[field])]
    layouts = {
        layout.name: layout
        for layout in (schema.GRAPH, schema.VERSION, *schema.BLOCK.nested.values(), schema.BLOCK)
    }
    layouts |= zip(members("Attribute"), list(schema.ATTRIBUTES.values())[1:76], strict=False)
    types = {"int32": "i32", "uint32": "u32", "ubyte": "u8", "ulong": "u64", "string": "str"}
    types |= dict.fromkeys([*enums.values(), "NanPropagationMode"], "u32") | {"Attribute": "union"}
    for name, layout in layouts.items():
        theirs = re.findall(r"_?([a-z]\w*)\s*:\s*(\[?)(\w+)[^;]*;", bodies[name])
        ours = [(label, field.is_vector, field.type) for label, field in layout.fields.items()]
        assert ours == [(n, bool(v), types.get(t, t)) for n, v, t in theirs][: len(ours)], name
