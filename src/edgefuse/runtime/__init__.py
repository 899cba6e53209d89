"""Devices, and the running of programs on them."""
