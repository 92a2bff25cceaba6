"""The parts of every SVG picture.

Text and lines take the colour of the page's text, and fills are translucent, so one picture serves
light and dark themes. Colour only helps to find a rank: signs and dashes carry the meaning.
"""

import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from unicodedata import east_asian_width

from globaltensor._tools.pictures.drawing import Piece

# In pixels. The characters of monospace fonts are at most about 0.6 of the font's size wide.
_FONT, _CHAR, LINE, PAD = 13, 7.9, 18, 7
# The side of an element, unless that would give the pieces more than this room.
_ELEMENT, _ROOM = 36, 240
# Okabe and Ito's palette for colour-blind readers, with grey for black.
_COLOURS = "#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#999999"
FRAME = 'fill="none" stroke="currentColor" stroke-opacity="0.55"'

# In pixels, or a percentage of the picture's width.
Length = float | str


def document(
    width: float, height: float, title: str, description: str, parts: list[str], zooms: bool = True
) -> str:
    """Where there is less room, the whole picture ``zooms`` out, or else only percentages do."""
    width, height = round(width), round(height)
    view, shape = (f'viewBox="0 0 {width} {height}" ', "; height: auto") if zooms else ("", "")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'{view}font-family="monospace" font-size="{_FONT}" fill="currentColor" '
        f'style="color-scheme: light dark; max-width: 100%{shape}">'
        f"{unseen('title', title)}{unseen('desc', description)}{''.join(parts)}</svg>"
    )


def in_html(svg: str) -> str:
    """Notebooks prefer HTML, in which a picture takes the colour of the theme's text."""
    return f'<div style="max-width: 100%">{svg}</div>'


def unseen(tag: str, words: str) -> str:
    """Without this class, Sphinx's search fails as it tries to highlight what has no place."""
    return f'<{tag} class="nohighlight">{escape(words)}</{tag}>'


def colour_of(rank: int) -> str:
    return _COLOURS[rank % len(_COLOURS)]


def scale_for(rows: int, columns: int) -> float:
    """Return the side of an element, given how many lie below and beside each other."""
    return min(_ELEMENT, _ROOM / max(rows, columns, 1))


def size_of(piece: Piece, scale: float) -> tuple[float, float]:
    """Return the width and the height: to scale, but no less than the words need."""
    width, height = piece.width * _CHAR + 2 * PAD, (1 + len(piece.lines)) * LINE + 2 * PAD
    return max(width, piece.columns * scale), max(height, piece.rows * scale)


def framed(piece: Piece, x: float, y: float, width: float, height: float) -> list[str]:
    colour = colour_of(piece.rank)
    look = f'rx="4" fill="{colour}" fill-opacity="0.22" stroke="{colour}" stroke-width="1.5"'
    look += ' stroke-dasharray="5 3"' if piece.is_term else ""
    centre, middle = x + width / 2, y + (height - len(piece.lines) * LINE) / 2
    parts = [rectangle(x, y, width, height, look), text(piece.label, centre, middle, bold=True)]
    for at, line in enumerate(piece.lines, start=1):
        # By their ends, as some renderers drop the spaces that begin a line.
        parts.append(text(line, centre + span(line) / 2, middle + at * LINE, "end"))
    return parts


def wrapped(phrases: Iterable[str], width: float) -> list[str]:
    """Return lines of about this width, broken between the phrases where that is enough."""
    glued = " ".join(phrase.replace(" ", "\N{NO-BREAK SPACE}") for phrase in phrases)
    return textwrap.wrap(glued, int(width / _CHAR), break_on_hyphens=False)


def paragraph(lines: Sequence[str], top: float, bold: bool = False) -> list[str]:
    return [text(x, 0, top + (at + 0.5) * LINE, "start", bold) for at, x in enumerate(lines)]


def span(words: str) -> float:
    return _CHAR * sum(2 if east_asian_width(char) in "WF" else 1 for char in words)


def rectangle(x: Length, y: float, width: Length, height: float, look: str) -> str:
    place = f'x="{_length(x)}" y="{y:.1f}"'
    return f'<rect {place} width="{_length(width)}" height="{height:.1f}" {look}/>'


def text(words: str, x: Length, middle: float, anchor: str = "middle", bold: bool = False) -> str:
    if not words:
        return ""
    # Plain spaces would collapse, and the columns of numbers with them.
    content = escape(words).replace(" ", "&#160;")
    look = f'text-anchor="{anchor}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{_length(x)}" y="{middle + _FONT * 0.35:.1f}" {look}>{content}</text>'


def _length(length: Length) -> str:
    return length if isinstance(length, str) else f"{length:.1f}"
