"""A drawing in plain ASCII."""

from globaltensor._tools.pictures.drawing import Cell, Drawing, height_of, width_of
from globaltensor._tools.pictures.exchange import Exchange


def as_text(drawing: Drawing) -> str:
    columns = zip(drawing.column_labels, *drawing.rows, strict=True)
    widths = [max(len(label), *map(width_of, cells)) for label, *cells in columns]
    margin = max(len(label) + 1 if label else 0 for label in drawing.row_labels)
    rule = " " * margin + "+" + "+".join("-" * (width + 2) for width in widths) + "+"
    heads = "   ".join(map(_centred, drawing.column_labels, widths))
    lines = [" ".join(drawing.caption), " " * (margin + 2) + heads, rule]
    for label, row in zip(drawing.row_labels, drawing.rows, strict=True):
        for at in range(height_of(row)):
            cells = " | ".join(
                f"{_line(cell, at):^{n}}" for cell, n in zip(row, widths, strict=True)
            )
            lines.append(f"{'' if at else label:{margin}}| {cells} |")
        lines.append(rule)
    return "\n".join(line.rstrip() for line in [*lines, drawing.note] if line.strip())


def exchange_as_text(exchange: Exchange) -> str:
    lines = [as_text(exchange.before), " ".join(exchange.summary)]
    for number, arrows in enumerate(exchange.rounds):
        lines += ["  and then the sums:"] * number + [f"  {arrow}" for arrow in arrows]
    return "\n".join(filter(None, [*lines, as_text(exchange.after), exchange.note]))


def _line(cell: Cell, at: int) -> str:
    """Signs go on the first line, between the labels."""
    parts = []
    for item in cell:
        if isinstance(item, str):
            parts.append(" " * len(item) if at else item)
        else:
            lines = [item.label, *item.lines]
            parts.append(_centred(lines[at] if at < len(lines) else "", item.width))
    return "".join(parts)


def _centred(text: str, width: int) -> str:
    """This leans right where a cell leans left, so that the two even out."""
    return text.rjust((width + len(text) + 1) // 2).ljust(width)
