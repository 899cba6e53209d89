"""A front end beside the importers: graphs that callers write with `Builder` and `ef.ops`."""
