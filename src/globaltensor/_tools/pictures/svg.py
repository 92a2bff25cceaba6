"""A drawing as SVG.

Text and lines take the colour of the page's text, and fills are translucent, so one picture serves
light and dark themes. Colour only helps to find a rank: signs and dashes carry the meaning.
"""

from html import escape
from itertools import accumulate
from unicodedata import east_asian_width

from globaltensor._tools.pictures.drawing import Cell, Drawing, Piece, height_of, width_of

# In pixels. The characters of monospace fonts are at most about 0.6 of the font's size wide.
_FONT, _CHAR, _LINE, _PAD = 13, 7.9, 18, 7
# Okabe and Ito's palette for colour-blind readers, with grey for black.
_COLOURS = "#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#999999"


def as_svg(drawing: Drawing, description: str) -> str:
    columns = zip(drawing.column_labels, *drawing.rows, strict=True)
    widths = [max(_span(label), *map(_width, cells)) + 2 * _PAD for label, *cells in columns]
    heights = [height_of(row) * _LINE + 4 * _PAD for row in drawing.rows]
    left = max(_span(label) + _PAD if label else 1 for label in drawing.row_labels)
    top = _LINE * (1 + any(drawing.column_labels)) + _PAD
    xs, ys = list(accumulate(widths, initial=left)), list(accumulate(heights, initial=top))

    parts = [_text(drawing.title, 0, _LINE / 2, "start")]
    for label, x, width in zip(drawing.column_labels, xs, widths, strict=False):
        parts.append(_text(label, x + width / 2, top - _LINE / 2 - 2))
    for label, row, y, height in zip(drawing.row_labels, drawing.rows, ys, heights, strict=False):
        parts.append(_text(label, left - _PAD, y + height / 2, "end"))
        for cell, x, width in zip(row, xs, widths, strict=False):
            frame = 'fill="none" stroke="currentColor" stroke-opacity="0.55"'
            parts.append(_rectangle(x, y, width, height, frame))
            parts += _cell(cell, x + (width - _width(cell)) / 2, y + _PAD, height - 2 * _PAD)
    parts.append(_text(drawing.note, 0, ys[-1] + _PAD + _LINE / 2, "start"))

    width = round(max(xs[-1], _span(drawing.title), _span(drawing.note)) + 2)
    height = round(ys[-1] + (_LINE + _PAD if drawing.note else 2))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="{_FONT}" '
        'fill="currentColor" style="color-scheme: light dark">'
        f"<title>{escape(drawing.title)}</title><desc>{escape(description)}</desc>"
        f"{''.join(parts)}</svg>"
    )


def _cell(cell: Cell, x: float, y: float, height: float) -> list[str]:
    parts = []
    for item in cell:
        width = _width([item])
        if isinstance(item, str):
            sign = item.strip().replace("!=", "\N{NOT EQUAL TO}")
            parts.append(_text(sign, x + width / 2, y + height / 2, bold=True))
        else:
            colour = _COLOURS[item.rank % len(_COLOURS)]
            look = (
                f'rx="4" fill="{colour}" fill-opacity="0.22" stroke="{colour}" stroke-width="1.5"'
            )
            look += ' stroke-dasharray="5 3"' if item.is_term else ""
            parts.append(_rectangle(x, y, width, height, look))
            centre, middle = x + width / 2, y + _PAD + _LINE / 2
            parts.append(_text(item.label, centre, middle, bold=True))
            for at, line in enumerate(item.lines, start=1):
                # By their ends, as some renderers drop the spaces that begin a line.
                parts.append(_text(line, centre + _span(line) / 2, middle + at * _LINE, "end"))
        x += width
    return parts


def _width(cell: Cell) -> float:
    pieces = sum(isinstance(item, Piece) for item in cell)
    return width_of(cell) * _CHAR + _PAD * (2 * pieces + cell.count("(") + cell.count(")"))


def _span(text: str) -> float:
    return _CHAR * sum(2 if east_asian_width(char) in "WF" else 1 for char in text)


def _rectangle(x: float, y: float, width: float, height: float, look: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {look}/>'


def _text(text: str, x: float, middle: float, anchor: str = "middle", bold: bool = False) -> str:
    if not text:
        return ""
    # Plain spaces would collapse, and the columns of numbers with them.
    content = escape(text).replace(" ", "&#160;")
    look = f'text-anchor="{anchor}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x:.1f}" y="{middle + _FONT * 0.35:.1f}" {look}>{content}</text>'
