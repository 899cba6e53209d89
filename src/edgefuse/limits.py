"""The stated limits. Each is far above what real models need, and is refused before any work."""

MAX_RANK = 16
MAX_NODES = 200_000
"""Operators in a file, over all of its sub-graphs."""
MAX_PRIMITIVES = 2_000_000
"""Primitives in one trace, after functions are inlined and loops unrolled."""
MAX_NESTING = 32
"""Depth of sub-graphs and function calls."""
MAX_TENSOR_BYTES = 1 << 36
MAX_FOLDED_BYTES = 1 << 32
"""One constant computed while the model is compiled."""
MAX_SHAPE_ELEMENTS = 1 << 16
"""Elements of a tensor that is read as sizes, axes or other options, and parts of a split."""
MAX_READ_SIZES = 1024
"""The same, if the elements are known only in a run. Each becomes a symbol."""
MAX_WINDOW_TAPS = 1 << 16
"""Of a pooling window that is over twice as wide as its input."""
MAX_UNROLLED_STEPS = 4096
"""Iterations of a loop whose shapes change from step to step."""
MAX_LIBRARY_WEIGHT_BYTES = (1 << 31) - (1 << 27)
"""In a C library for a processor, whose code reaches its data by 32-bit offsets."""
MAX_PROMPT_CHARACTERS = 1 << 22
MAX_TEMPLATE_SECONDS = 2
"""Of processor time, for a chat template."""
MAX_TEMPLATE_BYTES = 1 << 29
