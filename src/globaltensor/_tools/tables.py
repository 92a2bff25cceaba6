"""A table with a line of summary, as aligned text and as HTML."""

from collections.abc import Collection, Sequence
from html import escape
from typing import NamedTuple

from globaltensor._tools.escaping import printable


class Table(NamedTuple):
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()
    above: str = ""
    below: str = ""

    def as_text(self) -> str:
        padded = []
        for column in self._columns():
            pad = str.rjust if column[0] in self.numeric else str.ljust
            width = max(map(len, column))
            padded.append([pad(cell, width) for cell in column])
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return "\n".join(filter(None, [self.above, *lines, self.below]))

    def as_html(self) -> str:
        columns = [
            [
                f'<{tag} style="text-align: {"right" if head in self.numeric else "left"}">'
                f"{escape(cell)}</{tag}>"
                for tag, cell in [("th", head), *(("td", cell) for cell in cells)]
            ]
            for head, *cells in self._columns()
        ]
        rows = "".join(f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True))
        above, below = (
            f"<p>{escape(text)}</p>" if text else "" for text in (self.above, self.below)
        )
        # Without these classes, MathJax would take a name between dollar signs for a formula.
        opening = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
        return f"{opening}{above}<table>{rows}</table>{below}</div>"

    def _columns(self) -> list[list[str]]:
        """Leave out those that are empty."""
        columns = zip(self.heads, *self.rows, strict=True)
        return [list(map(printable, column)) for column in columns if any(column[1:])]
