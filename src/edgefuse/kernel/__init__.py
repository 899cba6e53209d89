"""Kernel IR, its builder, and the legaliser that fits it to a target."""
