"""The operators of the default domain, a family to a module. Importing one registers it."""

from edgefuse.importers.onnx.standard import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    constants,
    convolution,
    indexing,
    matrices,
    movement,
    normalization,
    pooling,
    reductions,
    resize,
)
