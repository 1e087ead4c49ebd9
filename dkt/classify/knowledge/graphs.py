"""Walks over a directed acyclic graph, given as each node's parents."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence


def levels_above(node: str, parents: Callable[[str], Iterable[str]]) -> Iterator[set[str]]:
    """Yield `node`, then its ancestors one step away, two steps away and so on, each once."""
    level, seen = {node}, {node}
    while level:
        yield level
        level = {parent for child in level for parent in parents(child)} - seen
        seen |= level


def lineage(node: str, parents: Callable[[str], Iterable[str]]) -> set[str]:
    """Return `node` and all its ancestors."""
    return set().union(*levels_above(node, parents))


def node_heights(parents: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the length of the longest path down from each node of an acyclic graph."""
    waiting = Counter(parent for above in parents.values() for parent in above)
    ready = [node for node in parents if node not in waiting]
    heights = dict.fromkeys(ready, 0)
    while ready:
        node = ready.pop()
        for parent in parents.get(node, ()):
            heights[parent] = max(heights.get(parent, 0), heights[node] + 1)
            waiting[parent] -= 1
            if not waiting[parent]:
                ready.append(parent)
    return heights
