"""Measures each GPU template's candidates on the device, and keeps the fastest that are right."""

from edgefuse.tuner.search import tune, tune_model

__all__ = ["tune", "tune_model"]
