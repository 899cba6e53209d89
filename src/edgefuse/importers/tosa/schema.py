"""The field tables of the TOSA flatbuffer, for reading and for writing."""

from __future__ import annotations

from edgefuse.importers.flatbuffer import Layout

OPERATOR_NAMES = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE

    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE
    SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE
    MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED
    MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER
    MATMUL_T ARGMIN
""".split()  # noqa: SIM905
"""By code, which is also the tag of the operator's attributes. Those after the gap are 1.1's."""

TYPE_NAMES = """
    UNKNOWN BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2

    FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0 INT64 MXINT8
""".split()  # noqa: SIM905

ENUMS = {
    "op": OPERATOR_NAMES,
    "type": TYPE_NAMES,
    "acc_type": TYPE_NAMES,
    "mode": ["UNKNOWN", "NEAREST", "BILINEAR"],
    "nan_mode": ["UNKNOWN", "PROPAGATE", "IGNORE"],
    "rounding_mode": ["UNKNOWN", "SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"],
}
"""The names of a field's values, by the name of the field."""

_AXIS = "axis:i32"
_AXIS_AND_NAN = "axis:i32 nan_mode:u32"
_CONVOLUTION = "pad:[i32] stride:[i32] dilation:[i32] local_bound:bool acc_type:u32"
_ATTRIBUTE_FIELDS = {
    "ARGMAX": _AXIS_AND_NAN,
    "AVG_POOL2D": "kernel:[i32] stride:[i32] pad:[i32] acc_type:u32",
    "CONV2D": _CONVOLUTION,
    "CONV3D": _CONVOLUTION,
    "DEPTHWISE_CONV2D": _CONVOLUTION,
    "FFT2D": "inverse:bool local_bound:bool",
    "MAX_POOL2D": "kernel:[i32] stride:[i32] pad:[i32] nan_mode:u32",
    "RFFT2D": "local_bound:bool",
    "TRANSPOSE_CONV2D": "out_pad:[i32] stride:[i32] local_bound:bool acc_type:u32",
    "CLAMP": "min_val:[u8] max_val:[u8] nan_mode:u32",
    "ARITHMETIC_RIGHT_SHIFT": "round:bool",
    "MAXIMUM": "nan_mode:u32",
    "MINIMUM": "nan_mode:u32",
    "REDUCE_ALL": _AXIS,
    "REDUCE_ANY": _AXIS,
    "REDUCE_MAX": _AXIS_AND_NAN,
    "REDUCE_MIN": _AXIS_AND_NAN,
    "REDUCE_PRODUCT": _AXIS,
    "REDUCE_SUM": _AXIS,
    "CONCAT": _AXIS,
    "REVERSE": _AXIS,
    "TRANSPOSE": "perms:[i32]",
    "RESIZE": "mode:u32",
    "CAST": "input_unsigned:bool",
    "RESCALE": (
        "scale32:bool rounding_mode:u32 per_channel:bool input_unsigned:bool output_unsigned:bool"
    ),
    "CUSTOM": "operator_name:str domain_name:str implementation_attrs:[u8]",
    "COND_IF": "then_graph:str else_graph:str",
    "WHILE_LOOP": "cond_graph:str body_graph:str",
    "DIM": _AXIS,
    "ARGMIN": _AXIS_AND_NAN,
}
ATTRIBUTES = {name: Layout(name, _ATTRIBUTE_FIELDS.get(name, "")) for name in OPERATOR_NAMES}

VERSION = Layout("Version", "major:i32=-1 minor:i32=-1 patch:i32=-1 draft:bool=1")
TENSOR = Layout(
    "TosaTensor",
    "name:str shape:[i32] type:u32 data:[u8] variable:bool is_unranked:bool variable_name:str "
    "offset:u64 size:u64 scale_type:u32",
)
SHAPE = Layout("TosaShape", "name:str rank:u32 data:[u8]")
OPERATOR = Layout("TosaOperator", "op:u32 attribute:union inputs:[str] outputs:[str]")
BLOCK = Layout(
    "TosaBasicBlock",
    "name:str operators:[TosaOperator] tensors:[TosaTensor] inputs:[str] outputs:[str] "
    "shapes:[TosaShape]",
    *(OPERATOR, TENSOR, SHAPE),
)
REGION = Layout("TosaRegion", "name:str blocks:[TosaBasicBlock]", BLOCK)
GRAPH = Layout("TosaGraph", "version:Version regions:[TosaRegion]", VERSION, REGION)
