"""The implementation of the public API. Import its names from `edgefuse`.

What a cached load and a run on `cpu` never need is imported where it is used, to keep starts short.
"""
