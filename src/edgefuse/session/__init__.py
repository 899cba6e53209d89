"""A model on its devices: which module a run needs, its state, its arenas and the run itself."""
