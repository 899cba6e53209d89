"""The importer of Circle files: TFLite's, with the operators that Circle adds."""

from edgefuse.importers.circle import operators
from edgefuse.importers.tflite import open_model

__all__ = ["open_model", "operators"]
