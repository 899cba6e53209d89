"""The NumPy backend, which also folds constants."""

from edgefuse.reference.interpreter import fold, run_graph, run_node
from edgefuse.reference.primitives import extents

__all__ = ["extents", "fold", "run_graph", "run_node"]
