"""The field tables, against LiteRT's binding of the schema."""

import inspect
import re

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as binding

from edgefuse.importers.tflite import schema
from edgefuse.importers.tflite.registry import known_operators

FLAGS = {
    "bool": "Bool", "i8": "Int8", "u8": "Uint8", "i16": "Int16", "u16": "Uint16", "i32": "Int32",
    "u32": "Uint32", "i64": "Int64", "u64": "Uint64", "f32": "Float32", "f64": "Float64",
}  # fmt: skip
CIRCLE_ONLY = {schema.CIRCLE.operators[n] for n in schema.CIRCLE.operators if n < 0}
OPTIONS = {
    known.options.name: known.options
    for known in known_operators().values()
    if known.options and known.name not in CIRCLE_ONLY
}


def with_nested(layout):
    return [layout, *(inner for nested in layout.nested.values() for inner in with_nested(nested))]


LAYOUTS = [*with_nested(schema.MODEL), schema.BLOCKWISE, *schema.INDEX_VECTORS.values()]
LAYOUTS += OPTIONS.values()


def numbering(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def test_fields_have_the_slots_types_and_defaults_of_the_binding():
    empty = flatbuffers.Builder()
    empty.StartObject(0)
    empty.Finish(empty.EndObject())
    for layout in LAYOUTS:
        table = getattr(binding, layout.name)
        getters = {name.lower(): getter for name, getter in vars(table).items()}
        for name, field in layout.fields.items():
            where, getter = f"{layout.name}.{name}", getters[name.replace("_", "")]
            source = inspect.getsource(getter)
            slot = (int(re.search(r"Offset\((\d+)\)", source)[1]) - 4) // 2
            assert slot == field.slot + (field.type == "union"), where
            assert field.is_vector == ("(self, j)" in source), where
            if field.type in FLAGS:
                assert f"Get(flatbuffers.number_types.{FLAGS[field.type]}Flags" in source, where
                if not field.is_vector:
                    default = getter(table.GetRootAs(empty.Output()))
                    assert np.float32(default) == np.float32(field.default), where
            else:
                call = {"str": "String(", "union": "Union("}.get(field.type, f"{field.type}()")
                assert call in source, where


def test_options_have_the_tags_of_the_binding():
    for name, layout in OPTIONS.items():
        union = binding.BuiltinOptions2 if layout.second else binding.BuiltinOptions
        assert getattr(union, name) == layout.tag, name


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schema.TFLITE.operators, binding.BuiltinOperator),
        (schema.TFLITE.tensor_types, binding.TensorType),
        (schema.PADDINGS, binding.Padding),
        ({n: layout.name for n, layout in schema.INDEX_VECTORS.items()}, binding.SparseIndexVector),
        ({schema.TFLITE.blockwise_tag: schema.BLOCKWISE.name}, binding.QuantizationDetails),
    ],
)
def test_numbers_have_the_names_of_the_binding(ours, theirs):
    names = numbering(theirs)
    assert {n: name.upper() for n, name in ours.items()} == {n: names[n].upper() for n in ours}
