"""The compiler, as its own table of contents."""

from __future__ import annotations

from edgefuse import templates
from edgefuse.compiler.assembly import Keep, assemble
from edgefuse.fusion import choose_storage, fuse
from edgefuse.graph import Graph
from edgefuse.options import Options
from edgefuse.passes import simplify
from edgefuse.program import Program
from edgefuse.target import Target


def compile_graph(
    graph: Graph, target: Target, options: Options, keep: Keep = lambda data: data
) -> Program:
    graph = simplify(graph, options)
    fused = fuse(graph, target, options, templates.chaining(target, options))
    storage = choose_storage(fused, options)
    return assemble(storage, target, options, keep)
