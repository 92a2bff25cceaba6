"""The ``run`` directive, which runs scripts of docs/examples and shows what they print.

Each line is a command. They run in order, in a temporary copy of that folder::

    .. run::
       :plot: losses.csv

       globaltensor run -n 4 transformer.py --csv losses.csv

``plot`` names a table that the commands write, with a column of steps and then columns of losses.
The first of those is drawn as a line, and the others as marks that take turns along it.
"""

import contextlib
import csv
import io
import math
import shlex
import shutil
import tempfile
from html import escape
from pathlib import Path

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.util.docutils import SphinxDirective

from globaltensor.__main__ import main
from globaltensor._tools.pictures.svg import unseen

_EXAMPLES = Path(__file__).parents[1] / "examples"
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 455, 15, 255
_MARKS = [
    ("#2f7fe0", "m-5 0 a5 5 0 1 0 10 0 a5 5 0 1 0 -10 0"),
    ("#dd7411", "m-4.5 -4.5 h9 v9 h-9 z"),
    ("#23a055", "m0 -6 l6 10 h-12 z"),
    ("#b45cd6", "m0 -6 l6 6 l-6 6 l-6 -6 z"),
]


class Run(SphinxDirective):
    has_content = True
    option_spec = {"plot": directives.unchanged_required}  # noqa: RUF012

    def run(self):
        self.assert_has_content()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for script in _EXAMPLES.glob("*.py"):
                self.env.note_dependency(script)
                shutil.copy(script, folder)
            text = "".join(f"$ {line}\n{self._output(line)}" for line in self.content).rstrip()
            shown = [nodes.literal_block(text, text, language="console")]
            if table := self.options.get("plot"):
                shown.append(nodes.raw("", _plot(Path(table).read_text()), format="html"))
        return shown

    def _output(self, command):
        words = shlex.split(command)
        if words[:2] != ["globaltensor", "run"]:
            raise self.error(f"Only `globaltensor run` can be run here, not {command!r}.")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                status = main(words[1:])
            except SystemExit as ending:
                status = ending.code
        if status:
            raise self.error(f"{command!r} ended with status {status}.")
        return output.getvalue()


def _plot(table):
    (_, line_name, *mark_names), *rows = csv.reader(table.splitlines())
    steps, line, *others = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    ceiling = math.ceil(max(max(curve) for curve in (line, *others)))

    def x(step):
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss):
        return round(_BOTTOM - (_BOTTOM - _TOP) * loss / ceiling, 1)

    parts = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "step"), _text(16, y(ceiling / 2), "loss")]
    for loss in range(ceiling + 1):
        parts.append(_line(f"M{_LEFT} {y(loss)} H{_RIGHT}", opacity=0.2))
        parts.append(_text(_LEFT - 12, y(loss), loss))
    parts += [_text(x(step), _BOTTOM + 16, step) for step in range(0, int(steps[-1]) + 1, 5)]

    points = " ".join(f"{x(step)} {y(loss)}" for step, loss in zip(steps, line, strict=True))
    key_x, key_y = _RIGHT + 30, _TOP + 18
    parts.append(_line(f"M{points} M{key_x - 10} {key_y} h20"))
    parts.append(_text(key_x + 18, key_y, line_name, "start"))
    for turn, (name, curve) in enumerate(zip(mark_names, others, strict=True)):
        key_y += 20
        colour, shape = _MARKS[turn]
        spots = list(zip(map(x, steps), map(y, curve), strict=True))[turn :: len(others)]
        path = " ".join(f"M{left} {top} {shape}" for left, top in [*spots, (key_x, key_y)])
        parts += [f'<path d="{path}" fill="{colour}"/>', _text(key_x + 18, key_y, name, "start")]

    title = f"Loss by step: {', '.join([line_name, *mark_names])}"
    return (
        f'<svg class="plot" role="img" viewBox="0 0 {_RIGHT + 115} {_BOTTOM + 50}" font-size="13" '
        f'fill="currentColor" style="width: 100%; max-width: 42em">'
        f"{unseen('title', title)}{''.join(parts)}</svg>"
    )


def _line(path, opacity=1):
    return f'<path d="{path}" fill="none" stroke="currentColor" opacity="{opacity}"/>'


def _text(x, y, text, anchor="middle"):
    return f'<text x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{escape(str(text))}</text>'


def setup(app):
    app.add_directive("run", Run)
    return {"parallel_read_safe": True}
