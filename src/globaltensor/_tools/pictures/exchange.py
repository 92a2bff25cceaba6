"""What a picture of a conversion says: the pieces before and after, and each message."""

from collections.abc import Mapping
from typing import NamedTuple

from globaltensor._boxing.cells import plans_of_groups
from globaltensor._tools.pictures.drawing import Contents, Drawing, Piece, draw, piece_of, region
from globaltensor._trace.traffic import traffic
from globaltensor._values.box import volume
from globaltensor._values.layout import Layout
from globaltensor._values.spec import Spec


class Arrow(NamedTuple):
    sender: int
    receiver: int
    region: str
    bytes: int

    def __str__(self) -> str:
        return (
            f"rank {self.sender} -> rank {self.receiver}: {self.region}, {exact_bytes(self.bytes)}"
        )


class Exchange(NamedTuple):
    before: Drawing
    after: Drawing
    # Each rank's piece by itself, with its region where its values are not shown.
    pieces_before: list[Piece]
    pieces_after: list[Piece]
    # A second round passes on what the first has summed.
    rounds: list[list[Arrow]]
    summary: list[str]
    note: str


def draw_exchange(
    name: str,
    spec: Spec,
    target: Layout,
    world_size: int,
    contents: tuple[Mapping[int, Contents], Mapping[int, Contents]],
    note: str,
) -> Exchange:
    shape, source = spec.shape, spec.layout
    rounds: tuple[list[Arrow], list[Arrow]] = [], []
    summary = ["nothing is sent"]
    if sent := traffic(spec, target):
        for plan in plans_of_groups(source, target, shape):
            for sender, receiver, box, spreads in plan.messages():
                size = volume(box) * spec.dtype.itemsize
                rounds[spreads].append(Arrow(sender, receiver, region(box), size))
        count = sum(map(len, rounds))
        summary = [
            f"{sent.kind}:",
            exact_bytes(sent.bytes),
            f"in {count} message{'s' * (count > 1)}",
        ]

    def pieces(layout: Layout, held: Mapping[int, Contents]) -> list[Piece]:
        plain = (piece_of(rank, shape, layout, held) for rank in layout.ranks)
        return [
            x._replace(lines=x.lines or [region(layout.box(shape, x.rank) or ())]) for x in plain
        ]

    return Exchange(
        draw(name, shape, source, world_size, contents[0]),
        draw("", shape, target, world_size, contents[1]),
        pieces(source, contents[0]),
        pieces(target, contents[1]),
        [sorted(arrows, key=lambda x: (x.sender, x.receiver)) for arrows in rounds if arrows],
        summary,
        note,
    )


def exact_bytes(count: int) -> str:
    return f"{count:,} byte{'s' * (count > 1)}"
