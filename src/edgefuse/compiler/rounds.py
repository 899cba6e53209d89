"""Gathers the readings of sizes into rounds, so that few stages lie between them.

A detector that filters each of its 90 classes reads 90 counts. No count needs another, so one stage
computes them all, where the order of the file would make 90 stages.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

from edgefuse.expr import Expr, Size, Symbols, symbol
from edgefuse.expr.probing import symbols_in
from edgefuse.graph import Graph, Node, Value
from edgefuse.graph import primitives as P


def rounds(nodes: Sequence[Node], symbols: Symbols) -> Iterator[list[Node]]:
    """The `Bind` and `Host` nodes, in groups whose inputs need only the groups before.

    A host function may have effects, so it keeps its place among the readings.
    """
    start = 0
    for end, node in enumerate(nodes):
        if isinstance(node.op, P.Host):
            yield from _readings(nodes[start:end], symbols)
            yield [node]
            start = end + 1
    yield from _readings(nodes[start:], symbols)


def _readings(nodes: Sequence[Node], symbols: Symbols) -> list[list[Node]]:
    keys = [key for node in nodes if isinstance(node.op, P.Bind) for key in node.op.keys]
    if not keys:
        return []
    key_of = {symbol(key): key for key in keys}
    key_of.update((name, key) for name, key in symbols.sources.items() if symbol(key) in key_of)
    related = [{key_of[x] for x in symbols_in(guard) if x in key_of} for guard in symbols.guards]
    related = [group for group in related if len(group) > 1]
    known_after: dict[str, int] = {}
    ready_after: dict[Value, int] = {}
    # All that follows may have the value of such a key built in, with no symbol to show it.
    fixed = set(keys) - set(symbols.sources.values())
    fixed |= {key_of[x] for guard in symbols.decisions for x in symbols_in(guard) if x in key_of}
    result: list[list[Node]] = []
    earliest = 0
    for node in nodes:
        waits = [ready_after.get(x, 0) for x in node.inputs]
        waits += [known_after[key_of[x]] for x in set(_symbols(node)) if x in key_of]
        number = max([earliest, *waits])
        ready_after.update(dict.fromkeys(node.outputs, number))
        if isinstance(node.op, P.Bind):
            result += [[] for _ in range(len(result), number + 1)]
            result[number].append(node)
            known_after.update(dict.fromkeys(node.op.keys, number + 1))
            earliest = earliest if fixed.isdisjoint(node.op.keys) else number + 1
            _wait_together([group for group in related if known_after.keys() >= group], known_after)
    return result


def _wait_together(groups: Sequence[set[str]], known_after: dict[str, int]) -> None:
    """Work may rely on a guard, which can be tested only once all of its symbols are known."""
    while uneven := [group for group in groups if len({known_after[key] for key in group}) > 1]:
        for group in uneven:
            known_after.update(dict.fromkeys(group, max(known_after[key] for key in group)))


def _symbols(item: object) -> Iterator[Expr]:
    """The variables in a node, or in any part of one."""
    if isinstance(item, Size | Expr):
        yield from symbols_in(item.expr if isinstance(item, Size) else item)
    elif isinstance(item, Node):
        yield from _symbols([item.op, *(y.shape for y in item.outputs)])
    elif isinstance(item, Graph):
        yield from _symbols(item.nodes)
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _symbols(part)
    elif is_dataclass(item):
        yield from _symbols([getattr(item, field.name) for field in fields(item)])
