"""Where a model comes from, and what its file says of its inputs and outputs."""
