"""Runs a function of the internal operator library as a model."""

import numpy as np

from edgefuse.api.model import Model
from edgefuse.dtypes import dtype_of
from edgefuse.fusion import Chaining, fuse
from edgefuse.graph import Graph, Trace, Value, tracing
from edgefuse.importers import ModelFile, TensorSpec
from edgefuse.options import Options
from edgefuse.passes import simplify
from edgefuse.program import leaves
from edgefuse.runtime.discovery import drivers
from edgefuse.session.devices import DeviceList
from edgefuse.session.loader import Loader
from edgefuse.session.session import Session
from edgefuse.source.origin import Origin


class FunctionFile(ModelFile):
    format = "function"

    def __init__(self, function, arrays, declared=None):
        self.function, shapes = function, declared or [None] * len(arrays)
        self.inputs = tuple(TensorSpec(f"x{n}", x.dtype, shapes[n]) for n, x in enumerate(arrays))
        self.outputs = ()

    def trace(self, feeds):
        results = self.function(*feeds.values())
        results = [results] if isinstance(results, Value) else list(results)
        self.outputs = tuple(
            TensorSpec(f"y{n}", y.dtype.numpy, None) for n, y in enumerate(results)
        )
        return results

    def layers(self):
        return []


def load_function(function, arrays, backend, *, general=False, declared=None, **options):
    """A model that takes inputs with the types of `arrays`, in any shape. Their own shapes are
    built in, unless it is to be `general`, or has `declared` shapes with names for the axes that
    vary. `backend` is a name or a driver."""
    driver = drivers(backend)[0] if isinstance(backend, str) else backend
    origin = Origin(FunctionFile(function, arrays, declared))
    loader = Loader(origin, Options(**{"threads": 2, **options}))
    shapes = {} if general or declared else {f"x{n}": x.shape for n, x in enumerate(arrays)}
    return Model(Session(loader, DeviceList((driver,)), shapes))


def run_function(function, arrays, backend, **options):
    return list(load_function(function, arrays, backend, **options).run(arrays).values())


def graph_of(function, arrays):
    inputs = tuple(Value(x.shape, dtype_of(x.dtype)) for x in arrays)
    with tracing(Trace()):
        results = function(*inputs)
    return Graph(inputs, (results,) if isinstance(results, Value) else tuple(results))


def groups_for(function, arrays, **options):
    """The groups on a processor, where no template joins two of them."""
    graph, options = graph_of(function, arrays), Options(**options)
    unchained = Chaining(lambda *_: False, lambda _: 0)
    target = drivers("cpu")[0].target
    fused = fuse(simplify(graph, target, options), target, options, unchained)
    return list(leaves(fused.steps))


def noise(*shape, dtype=np.float32, seed=0):
    """Seeded data: normal floats, or integers over the type's range (at most 16 bits of it)."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        return rng.integers(max(info.min, -(1 << 15)), min(info.max, 1 << 15) + 1, shape).astype(
            dtype
        )
    return rng.standard_normal(shape).astype(dtype)
