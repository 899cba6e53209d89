"""The NumPy backend, which also folds constants."""

from edgefuse.reference.interpreter import fold, run_graph, run_node

__all__ = ["fold", "run_graph", "run_node"]
