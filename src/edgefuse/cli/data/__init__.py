"""Turns the files that people have into a model's feeds."""
