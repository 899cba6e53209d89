"""What `edgefuse generate` needs around a decoder: its folder, its prompt and its sampling."""
