"""Exporters write a traced graph in another format. They know nothing of where it came from."""
