"""Where tensors live in the arena."""
