"""A conversion as SVG. Each rank has a column, and time runs down the page."""

import math
from itertools import groupby

from globaltensor._tools.pictures import svg
from globaltensor._tools.pictures.drawing import Piece
from globaltensor._tools.pictures.exchange import Arrow, Exchange, exact_bytes
from globaltensor._tools.pictures.svg import LINE, PAD

# In pixels: the least width, the height of an arrow, and the room over which ends are spread.
_NARROWEST, _DROP, _FAN = 250, 56, 48


def exchange_as_svg(exchange: Exchange, description: str) -> str:
    sheet = _Sheet(exchange)
    sheet.write(exchange.summary, bold=True)
    sheet.write(exchange.before.caption)
    sheet.draw_pieces(exchange.pieces_before)
    for number, arrows in enumerate(exchange.rounds):
        if number:
            summers = sorted({arrow.sender for arrow in arrows})
            sheet.draw_pieces([Piece(rank, ["adds"], False, 0, 0) for rank in summers])
        sheet.draw_arrows(arrows)
    sheet.draw_pieces(exchange.pieces_after)
    sheet.write(target := ["to", *exchange.after.caption[1:]])
    sheet.write(exchange.note.split())
    title = " ".join([*exchange.before.caption, *target])
    return svg.document(sheet.width + 2, sheet.top, title, description, sheet.parts)


class _Sheet:
    """Each method adds a band below those that are there."""

    def __init__(self, exchange: Exchange) -> None:
        pieces = exchange.pieces_before + exchange.pieces_after
        self._ranks = sorted({piece.rank for piece in pieces})
        tallest, widest = max(x.rows for x in pieces), max(x.columns for x in pieces)
        self._scale = svg.scale_for(2 * tallest, len(self._ranks) * widest)
        needs = [svg.size_of(piece, self._scale)[0] for piece in pieces]
        needs += [svg.span(x) + PAD for each in exchange.rounds for x in _loads(each).values()]
        self.width = max((max(needs) + PAD) * len(self._ranks), _NARROWEST)
        self.top = 0.0
        self.parts: list[str] = []

    def write(self, phrases: list[str], bold: bool = False) -> None:
        lines = svg.wrapped(phrases, self.width)
        self.parts += svg.paragraph(lines, self.top, bold)
        self.width = max([self.width, *map(svg.span, lines)])
        self.top += LINE * len(lines)

    def draw_pieces(self, pieces: list[Piece]) -> None:
        sizes = [svg.size_of(piece, self._scale) for piece in pieces]
        for piece, (width, height) in zip(pieces, sizes, strict=True):
            left = self._centre(piece.rank) - width / 2
            self.parts += svg.framed(piece, left, self.top + PAD, width, height)
        self.top += max(height for _, height in sizes) + 2 * PAD

    def draw_arrows(self, arrows: list[Arrow]) -> None:
        for rank, load in _loads(arrows).items():
            x, y = self._centre(rank), self.top + 2
            self.parts += svg.text("sends", x, y), svg.text(load, x, y + LINE)
        self.top += 2 * LINE - PAD / 2
        for arrow in arrows:
            start, end = (
                self._end(arrow.sender, arrow.receiver),
                self._end(arrow.receiver, arrow.sender),
            )
            self.parts.append(_arrow(arrow, start, end, self.top))
        self.top += _DROP - PAD / 2

    def _centre(self, rank: int) -> float:
        return 1 + (self._ranks.index(rank) + 0.5) * self.width / len(self._ranks)

    def _end(self, rank: int, other: int) -> float:
        """The ends at one rank lie side by side, in the order of the ranks at their other ends."""
        return self._centre(rank) + _FAN * (self._centre(other) / self.width - 0.5)


def _loads(arrows: list[Arrow]) -> dict[int, str]:
    by_sender = groupby(arrows, key=lambda arrow: arrow.sender)
    return {rank: exact_bytes(sum(arrow.bytes for arrow in own)) for rank, own in by_sender}


def _arrow(arrow: Arrow, start: float, end: float, top: float) -> str:
    colour, angle = svg.colour_of(arrow.sender), math.atan2(_DROP, end - start)
    barbs = [
        f"{end - 10 * math.cos(angle + turn):.1f} {top + _DROP - 10 * math.sin(angle + turn):.1f}"
        for turn in (-0.4, 0.4)
    ]
    tip = f"{end:.1f} {top + _DROP:.1f}"
    return (
        f'<path d="M{start:.1f} {top:.1f} L{tip} M{barbs[0]} L{tip} L{barbs[1]} Z" fill="{colour}" '
        f'stroke="{colour}" stroke-width="1.8" stroke-linejoin="round">'
        f"{svg.unseen('title', str(arrow))}</path>"
    )
