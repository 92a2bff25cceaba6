"""A tensor as SVG: a grid of its regions, each with the pieces of the ranks that hold it."""

from itertools import accumulate

from globaltensor._tools.pictures import svg
from globaltensor._tools.pictures.drawing import Cell, Drawing, Piece
from globaltensor._tools.pictures.svg import LINE, PAD

_NARROWEST_CAPTION = 190


def as_svg(drawing: Drawing, description: str) -> str:
    scale = svg.scale_for(
        sum(_pieces(row[0])[0].rows for row in drawing.rows),
        sum(piece.columns for cell in drawing.rows[0] for piece in _pieces(cell)),
    )
    # The caption has the shape, so a direction that is not cut needs no label.
    column_labels, row_labels = (
        labels if len(labels) > 1 else [""]
        for labels in (drawing.column_labels, drawing.row_labels)
    )
    widths = [
        max(svg.span(label), *(_width(cell, scale) for cell in cells)) + 2 * PAD
        for label, *cells in zip(column_labels, *drawing.rows, strict=True)
    ]
    heights = [
        max(svg.size_of(piece, scale)[1] for cell in row for piece in _pieces(cell)) + 2 * PAD
        for row in drawing.rows
    ]
    left = max(svg.span(label) + PAD if label else 1 for label in row_labels)
    xs = list(accumulate(widths, initial=left))
    room = max(xs[-1], _NARROWEST_CAPTION)
    caption, note = svg.wrapped(drawing.caption, room), svg.wrapped(drawing.note.split(), room)
    top = LINE * (len(caption) + any(column_labels)) + PAD
    ys = list(accumulate(heights, initial=top))

    parts = svg.paragraph(caption, 0)
    for label, x, width in zip(column_labels, xs, widths, strict=False):
        parts.append(svg.text(label, x + width / 2, top - LINE / 2 - 2))
    for label, row, y, height in zip(row_labels, drawing.rows, ys, heights, strict=False):
        parts.append(svg.text(label, left - PAD, y + height / 2, "end"))
        for cell, x, width in zip(row, xs, widths, strict=False):
            parts.append(svg.rectangle(x, y, width, height, svg.FRAME))
            start = x + (width - _width(cell, scale)) / 2
            parts += _cell(cell, start, y + PAD, height - 2 * PAD, scale)
    parts += svg.paragraph(note, ys[-1] + PAD)

    width = max(xs[-1], *map(svg.span, caption + note)) + 2
    height = ys[-1] + (LINE * len(note) + PAD if note else 2)
    return svg.document(width, height, " ".join(drawing.caption), description, parts)


def _cell(cell: Cell, x: float, y: float, height: float, scale: float) -> list[str]:
    parts = []
    for item in cell:
        width = _width([item], scale)
        if isinstance(item, str):
            sign = item.strip().replace("!=", "\N{NOT EQUAL TO}")
            parts.append(svg.text(sign, x + width / 2, y + height / 2, bold=True))
        else:
            parts += svg.framed(item, x, y, width, height)
        x += width
    return parts


def _pieces(cell: Cell) -> list[Piece]:
    return [item for item in cell if isinstance(item, Piece)]


def _width(cell: Cell, scale: float) -> float:
    signs = sum(
        svg.span(item) + PAD * (item in ("(", ")")) for item in cell if isinstance(item, str)
    )
    return signs + sum(svg.size_of(piece, scale)[0] for piece in _pieces(cell))
