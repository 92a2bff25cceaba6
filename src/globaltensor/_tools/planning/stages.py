"""Finds the marks that do not give the stages which they ask for."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from globaltensor._tools.planning.graph import Exit, Graph, Node, in_words
from globaltensor._values.placement import Placement

_MOST_NAMED = 4


def failed_stages(
    graph: Graph, marks: Iterable[Exit], placed: dict[Node, Placement], default: Placement
) -> Iterator[str]:
    """Yield a warning for each. ``marks`` are those that allow a copy, in order."""
    busy = {placed[x] for x in graph.nodes if x.computes or (x.is_parameter and x.tied)}
    follows_work, precedes_work = _around_work(graph)
    # What the stages so far are computed from, their placements, and what has been warned of.
    earlier: set[Node] = set()
    ended: set[Placement] = set()
    blamed: set[Node] = set()
    for mark in marks:
        node, home = mark.node, placed[mark.node]
        sources = _sources(node, earlier)
        if not node.pin or (node not in follows_work and not any(x.computes for x in sources)):
            continue  # it only pins an input or a weight
        earlier |= sources
        ended.add(home)
        earlier |= {x for x in graph.nodes if x.is_given and x.pin and x.pin.placement in ended}
        held, shared = _held_back(mark, earlier)
        strays = [x for x in held - blamed if placed[x] != default]
        is_empty = home not in busy and node in precedes_work and node not in mark.consumers
        is_astray = any(x.is_parameter or (x.computes and default not in busy) for x in strays)
        if is_astray and (home == default or not is_empty):
            stuck = in_words(placed[min(strays, key=lambda x: x.order)])
            problem = (
                f"The stage after the mark {node.site} is on {stuck}, and not on the default, "
                f"{in_words(default)}{'' if default in busy else ', which gets no work'}."
            )
        elif is_empty:
            problem = (
                f"The stage on {in_words(home)} gets no work. A mark ends a stage, and nothing is "
                f"computed between the mark {node.site} and the one before it. Mark the last "
                "value of the stage instead."
            )
        else:
            continue
        blamed |= held
        yield problem + _way_out(mark, shared, placed)


def _around_work(graph: Graph) -> tuple[set[Node], set[Node]]:
    """Return the nodes that depend on a computation, and those on which one depends."""
    consumers = {x: [other for other in x.tied if other.order > x.order] for x in graph.nodes}
    for exit in graph.exits:
        consumers[exit.node] += exit.consumers
    follows, precedes = set(), set()
    for node in graph.nodes:
        if node.computes or node in follows:
            follows.update(consumers[node])
    for node in reversed(graph.nodes):
        if any(x.computes or x in precedes for x in consumers[node]):
            precedes.add(node)
    return follows, precedes


def _sources(mark: Node, known: set[Node]) -> set[Node]:
    """Return what a marked value is computed from, also by writes in place."""

    def feeds(node: Node, other: Node) -> bool:
        is_older = other.order < (mark if other.writes else node).order
        return is_older and other not in known

    return _spread(mark, feeds)


def _held_back(mark: Exit, earlier: set[Node]) -> tuple[set[Node], list[Node]]:
    """Return what follows a mark and is placed only by values of earlier stages, and those."""
    # If the result of the mark is dropped, what follows uses its operand.
    starts = mark.consumers or [x for operand in mark.node.tied for x in operand.tied]
    seen, held, shared = set(earlier), set(), set()
    for start in starts:
        if start not in seen and start.order > mark.node.order:
            part = _spread(start, lambda _, other: other not in earlier)
            seen |= part
            ties = {other for node in part for other in node.tied if other in earlier}
            if ties and any(x.is_result for x in part) and not any(x.pin for x in part):
                held |= part
                shared |= ties
    return held, sorted(shared, key=lambda x: x.order)


def _spread(start: Node, may_pass: Callable[[Node, Node], bool]) -> set[Node]:
    reached, stack = {start}, [start]
    while stack:
        node = stack.pop()
        found = {other for other in node.tied if other not in reached and may_pass(node, other)}
        reached |= found
        stack += found
    return reached


def _way_out(mark: Exit, shared: Sequence[Node], placed: dict[Node, Placement]) -> str:
    text = ""
    if not mark.consumers:
        text = " The result of the mark is dropped: use it in place of its operand."
        shared = [x for x in shared if x not in mark.node.tied]
    if shared:
        names = list(dict.fromkeys(x.value for x in shared))
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
        text += (
            f" Both sides of the mark use {' and '.join(names)}. Pass "
            f"{'each' if len(shared) > 1 else 'it'} through on_placement to "
            f"{in_words(placed[shared[0]])} before use, which allows a copy of it."
        )
    return text
