"""The internal operator library: plain functions that build primitives.

Import as `from edgefuse import operators as ops`. Each checks its shapes and raises ModelError.
"""

from edgefuse.operators.attention import Sight, attention, for_both_of_a_pair, rotate
from edgefuse.operators.blocks import (
    BlockWeights,
    block_gather,
    block_matmul,
    expanded_block_matmul,
    repeat_blocks,
    unpack_codes,
)
from edgefuse.operators.branches import cond
from edgefuse.operators.caches import cache_length, continue_tokens, overwrite_tokens
from edgefuse.operators.control import check, variable
from edgefuse.operators.convolution import conv, conv_transpose, matmul
from edgefuse.operators.elementwise import (
    binary,
    bitcast,
    cast,
    clip,
    elu,
    equal,
    full,
    gelu,
    generate,
    hard_sigmoid,
    hard_swish,
    iota,
    leaky_relu,
    maximum,
    minimum,
    relu,
    sign,
    softplus,
    unary,
    where,
    widened,
)
from edgefuse.operators.indexing import (
    checked_index,
    gather,
    gather_nd,
    pad_from_border,
    resample,
    scatter,
    scatter_along,
    scatter_nd,
    table,
    take,
    take_along,
)
from edgefuse.operators.loops import Growth, device_loop, loop, sliding_slice, unrolled_loop
from edgefuse.operators.movement import (
    axes_in,
    axis_of,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    move_axis,
    narrow,
    pad,
    reshape,
    slice_axis,
    split,
    squeeze,
    stack,
    strided_slice,
    tile,
    transpose,
    unstack,
    with_axis,
)
from edgefuse.operators.pooling import average_pool, local_response, pool, window_counts
from edgefuse.operators.quantization import dequantize, quantize, rescale, saturate
from edgefuse.operators.recurrent import Gate, gru_cell, lstm_cell, over_time, split_gates
from edgefuse.operators.reduction import (
    arg_extreme,
    argsort,
    log_of_sum,
    log_softmax,
    log_sum_exp,
    mean,
    normalize,
    reduce,
    scan,
    softmax,
)
from edgefuse.operators.sizes import (
    bounds_of,
    data_of,
    example,
    from_sizes,
    host,
    is_known,
    read_extent,
    sizes_of,
    steps_between,
)
from edgefuse.operators.windows import channels_first, channels_last, sliding_window

__all__ = [
    "BlockWeights", "Gate", "Growth", "Sight", "arg_extreme", "argsort", "attention",
    "average_pool", "axes_in", "axis_of", "binary", "bitcast", "block_gather", "block_matmul",
    "bounds_of", "broadcast_to", "cache_length", "cast", "channels_first", "channels_last", "check",
    "checked_index", "clip", "concat", "cond", "continue_tokens", "conv", "conv_transpose",
    "data_of", "dequantize", "device_loop", "elu", "equal", "example", "expand_dims",
    "expanded_block_matmul", "flip", "for_both_of_a_pair", "from_sizes", "full", "gather",
    "gather_nd", "gelu", "generate", "gru_cell", "hard_sigmoid", "hard_swish", "host", "iota",
    "is_known", "leaky_relu", "local_response", "log_of_sum", "log_softmax", "log_sum_exp", "loop",
    "lstm_cell", "matmul", "maximum", "mean", "minimum", "move_axis", "narrow", "normalize",
    "over_time", "overwrite_tokens", "pad", "pad_from_border", "pool", "quantize", "read_extent",
    "reduce", "relu", "repeat_blocks", "resample", "rescale", "reshape", "rotate", "saturate",
    "scan", "scatter", "scatter_along", "scatter_nd", "sign", "sizes_of", "slice_axis",
    "sliding_slice", "sliding_window", "softmax", "softplus", "split", "split_gates", "squeeze",
    "stack", "steps_between", "strided_slice", "table", "take", "take_along", "tile", "transpose",
    "unary", "unpack_codes", "unrolled_loop", "unstack", "variable", "where", "widened",
    "window_counts", "with_axis",
]  # fmt: skip
