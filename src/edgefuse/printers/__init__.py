"""Spell Kernel IR in the language of each backend."""
