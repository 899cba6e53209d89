"""The field tables and numbering of TFLite files. Operators declare their own options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Layout

VERSION = 3
PADDINGS: Mapping[int, Literal["same", "valid"]] = {0: "same", 1: "valid"}


def padding_named(number: int) -> Literal["same", "valid"]:
    if number not in PADDINGS:
        raise ModelError(f"the padding {number} is unknown")
    return PADDINGS[number]


BLOCKWISE = Layout("BlockwiseQuantization", "scales:i32 zero_points:i32 block_size:i32")
QUANTIZATION = Layout(
    "QuantizationParameters",
    "_ _ scale:[f32] zero_point:[i64] details:union quantized_dimension:i32",
)
DIMENSION = Layout(
    "DimensionMetadata", "format:i8 dense_size:i32 array_segments:union array_indices:union"
)
INDEX_VECTORS = {
    tag: Layout(f"{name}Vector", f"values:[{kind}]")
    for tag, (name, kind) in enumerate([("Int32", "i32"), ("Uint16", "u16"), ("Uint8", "u8")], 1)
}
SPARSITY = Layout(
    "SparsityParameters",
    "traversal_order:[i32] block_map:[i32] dim_metadata:[DimensionMetadata]",
    DIMENSION,
)
TENSOR = Layout(
    "Tensor",
    "shape:[i32] type:i8 buffer:u32 name:str quantization:QuantizationParameters is_variable:bool "
    "sparsity:SparsityParameters shape_signature:[i32] _ _ external_buffer:u32",
    QUANTIZATION,
    SPARSITY,
)
CIRCLE_TENSOR = Layout("Tensor", f"{'_ ' * 10}compression_type:i8")
OPERATOR = Layout(
    "Operator",
    "opcode_index:u32 inputs:[i32] outputs:[i32] builtin_options:union custom_options:[u8] _ _ "
    "intermediates:[i32] large_custom_options_offset:u64 large_custom_options_size:u64 "
    "builtin_options_2:union",
)
SUBGRAPH = Layout(
    "SubGraph",
    "tensors:[Tensor] inputs:[i32] outputs:[i32] operators:[Operator]",
    TENSOR,
    OPERATOR,
)
OPERATOR_CODE = Layout(
    "OperatorCode", "deprecated_builtin_code:i8 custom_code:str _ builtin_code:i32"
)
BUFFER = Layout("Buffer", "data:[u8] offset:u64 size:u64")
METADATA = Layout("Metadata", "name:str buffer:u32")
TENSOR_MAP = Layout("TensorMap", "name:str tensor_index:u32")
SIGNATURE = Layout(
    "SignatureDef",
    "inputs:[TensorMap] outputs:[TensorMap] signature_key:str _ subgraph_index:u32",
    TENSOR_MAP,
)
MODEL = Layout(
    "Model",
    "version:u32 operator_codes:[OperatorCode] subgraphs:[SubGraph] _ "
    "buffers:[Buffer] _ metadata:[Metadata] signature_defs:[SignatureDef]",
    *(OPERATOR_CODE, SUBGRAPH, BUFFER, METADATA, SIGNATURE),
)

_TENSOR_TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
    resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS
    SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT
    LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG
    PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD
    REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
    REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
    SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE
    RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D
    IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS
    RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE
    RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD
    STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP
    STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE
    STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE
    STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
    STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE
    STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW
    STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""


@dataclass(frozen=True)
class Dialect:
    """What differs between the formats that share these tables."""

    format: str
    operators: Mapping[int, str]
    tensor_types: Mapping[int, str]
    blockwise_tag: int
    """Among the kinds of quantization. From 2 up, every other one changes what the data means."""


TFLITE = Dialect(
    "tflite", dict(enumerate(_OPERATORS.split())), dict(enumerate(_TENSOR_TYPES.split())), 2
)
_CIRCLE_OPERATORS = (
    "INSTANCE_NORM BCQ_FULLY_CONNECTED BCQ_GATHER GRU RMS_NORM ROPE RUN_MODEL ATTENTION"
)
_CIRCLE_TYPES = "uint4 ggml_q4_0 ggml_q4_1 ggml_q8_0 ggml_q8_1 mxfp4 mxint8"
CIRCLE = Dialect(
    "circle",
    {**TFLITE.operators, **{-n: name for n, name in enumerate(_CIRCLE_OPERATORS.split(), 2)}},
    {
        **dict(enumerate(_TENSOR_TYPES.split()[:19])),
        **{-n: name for n, name in enumerate(_CIRCLE_TYPES.split(), 1)},
    },
    3,
)
DIALECTS = {b"TFL3": TFLITE, b"CIR0": CIRCLE}
"""By file identifier."""
BUILTIN_NAMES = frozenset(CIRCLE.operators.values())
"""Of both dialects."""
