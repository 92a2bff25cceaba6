"""What must share a placement, what may be copied, and the solution. No tensors here."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from globaltensor._values.placement import Placement, ranks_in_short


class Pin(NamedTuple):
    placement: Placement
    # The mark or argument that asks for it, and where.
    reason: str


@dataclass(eq=False)
class Node:
    """A call with its results, or a parameter, buffer or input."""

    order: int
    name: str
    line: str = ""
    pin: Pin | None = None
    module: str = ""
    is_given: bool = False
    is_parameter: bool = False
    is_result: bool = False
    # Whether the call makes new values, unlike a view or a factory, and whether it does in place.
    computes: bool = False
    writes: bool = False
    tied: list["Node"] = field(default_factory=list)

    @property
    def site(self) -> str:
        return f"in {self.module} at {self.line}" if self.module else f"at {self.line}"

    @property
    def value(self) -> str:
        return self.name if self.is_given else f"the result of {self.name} {self.site}"


@dataclass(eq=False)
class Exit:
    """A value that is copied to those of its consumers that are elsewhere."""

    node: Node
    name: str
    line: str
    bytes: int
    consumers: list[Node] = field(default_factory=list)


class Copy(NamedTuple):
    """A value that a plan moves from one placement to another."""

    value: str
    source: Placement
    target: Placement
    bytes: int
    line: str

    def __repr__(self) -> str:
        route = f"{in_words(self.source)} -> {in_words(self.target)}"
        return f"{self.value}: {route}, {self.bytes:,} bytes, at {Path(self.line).name}"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.exits: list[Exit] = []

    def add(self, name: str, line: str = "", pin: Pin | None = None, module: str = "") -> Node:
        self.nodes.append(Node(len(self.nodes), name, line, pin, module))
        return self.nodes[-1]

    def add_exit(self, node: Node, name: str, line: str, bytes: int) -> Exit:
        self.exits.append(Exit(node, name, line, bytes))
        return self.exits[-1]

    def use(self, value: Node | Exit, consumer: Node) -> None:
        if isinstance(value, Exit):
            value.consumers.append(consumer)
        else:
            value.tied.append(consumer)
            consumer.tied.append(value)

    def solve(self, default: Placement) -> dict[Node, Placement]:
        """Spread each pin over all that is tied to it, forwards and backwards."""
        placed: dict[Node, Placement] = {}
        for start in self.nodes:
            if start.pin and start not in placed:
                reached = _reached_from(start)
                for node in reached:
                    if node.pin and node.pin.placement != start.pin.placement:
                        raise ValueError(_conflict(_path(reached, node)))
                placed.update(dict.fromkeys(reached, start.pin.placement))
        leaving = {exit.node for exit in self.exits}
        feeders = {node: exit.node for exit in self.exits for node in exit.consumers}
        for start in self.nodes:
            if start not in placed:
                reached = _reached_from(start)
                # A side computation, as for `h.max().item()`, is no reason for a copy.
                matters = any(x.is_given or x.is_result or x in leaving for x in reached)
                nearby = [placed[feeders[x]] for x in reached if feeders.get(x) in placed]
                placed.update(
                    dict.fromkeys(reached, default if matters or not nearby else nearby[0])
                )
        return placed

    def copies(self, placed: dict[Node, Placement]) -> tuple[Copy, ...]:
        return tuple(
            Copy(exit.name, placed[exit.node], target, exit.bytes, exit.line)
            for exit in self.exits
            for target in dict.fromkeys(placed[node] for node in exit.consumers)
            if target != placed[exit.node]
        )


def in_words(placement: Placement) -> str:
    return f"{placement.type} {ranks_in_short(placement)}"


def _reached_from(start: Node) -> dict[Node, Node | None]:
    """Return the nodes that are tied to ``start``, nearest first, each with the way back."""
    reached: dict[Node, Node | None] = {start: None}
    queue = deque([start])
    while queue:
        node = queue.popleft()
        for other in node.tied:
            if other not in reached:
                reached[other] = node
                queue.append(other)
    return reached


def _path(reached: dict[Node, Node | None], end: Node) -> list[Node]:
    path = [end]
    while (previous := reached[path[-1]]) is not None:
        path.append(previous)
    return path[::-1]


def _conflict(path: list[Node]) -> str:
    # Between two marks, a value that is older than both its neighbours feeds both sides.
    triples = zip(path, path[1:], path[2:], strict=False)
    forks = [node for left, node, right in triples if node.order < min(left.order, right.order)]
    if forks:
        fork = min(forks, key=lambda node: node.order)
        cause = f"Both depend on {fork.value}."
        way_out = "Pass it through on_placement before use, which allows a copy of it."
    else:
        cause = "One is computed from the other, and nothing between them allows a copy."
        way_out = "Put an on_placement without fixed=True between them, and use its result."
    pins = [f"  {in_words(x.pin.placement)}: {x.pin.reason}" for x in (path[0], path[-1]) if x.pin]
    return "\n".join([f"Two marks ask for different placements. {cause}", *pins, way_out])
