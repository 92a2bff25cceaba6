"""A Sphinx extension that draws global tensors by running the page's own examples.

Add ``"globaltensor._sphinx.pictures"`` to ``extensions`` in ``conf.py``. Then, below the
examples that make a tensor::

    .. picture:: x

    .. picture:: x, w, x @ w

    .. picture:: flow.show(model.weight, name="the weight", values=False)

The argument is a Python expression, or several with commas between them, which are drawn side by
side. A global tensor is drawn under the text of its expression; call ``flow.show`` for another
name or other options. An expression sees the variables as they are at that point of the page. It
must not change them or draw random numbers, as the doctest gate does not run it.

The examples run once for each page, on simulated ranks, and as under the gate: a ``# ranks: N``
marker starts afresh on N ranks, and without one there are ``picture_ranks`` (in ``conf.py``; 2 by
default). HTML gets inline SVG in a ``div.picture``, and other formats get text. A picture that
cannot be drawn is a warning, so it fails a build with ``-W``. Docstrings cannot have pictures.
"""

import ast
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from docutils import nodes  # type: ignore[import-untyped, unused-ignore]
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

from globaltensor._gate.parsing import Example, MalformedExampleError, Transcript, parse
from globaltensor._gate.running import run_simulated
from globaltensor._tools.pictures.picture import Picture, show

_ROW = "display: flex; flex-wrap: wrap; align-items: flex-start; gap: 1em 2em; margin: 1em 0"
_logger = logging.getLogger(__name__)


class _Request(nodes.General, nodes.Element):  # type: ignore[misc, unused-ignore]
    """Stands for a picture until the whole page has been read."""


class _PictureDirective(SphinxDirective):
    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        text = self.arguments[0].replace("\n", " ")
        try:
            tree = ast.parse(text, mode="eval").body
        except SyntaxError as error:
            raise self.error(f"A picture needs a Python expression: {error.msg}.") from None
        parts = tree.elts if isinstance(tree, ast.Tuple) else [tree]
        request = _Request(expressions=[ast.get_source_segment(text, part) for part in parts])
        self.set_source_info(request)
        return [request]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_config_value("picture_ranks", 2, "env", types=[int])
    app.add_directive("picture", _PictureDirective)
    app.connect("doctree-read", _draw_page)
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def _draw_page(app: Sphinx, page: nodes.document) -> None:
    by_file = defaultdict(list)
    for request in page.findall(_Request):
        by_file[request.source or ""].append(request)
    for path, requests in by_file.items():
        try:
            transcripts = parse(Path(path).read_text(app.config.source_encoding), path)
        except (OSError, MalformedExampleError) as error:
            for request in requests:
                _give_up(request, str(error))
            continue
        for transcript in reversed(transcripts):
            start = transcript.examples[0].line
            if own := [request for request in requests if (request.line or 0) > start]:
                _draw(transcript, own, transcript.ranks or app.config.picture_ranks)
                requests = requests[: -len(own)]
        for request in requests:
            _give_up(request, "There is no example above it.")


def _draw(transcript: Transcript, requests: list[_Request], world_size: int) -> None:
    """Run the examples, with one more at the line of each picture."""
    if transcript.backend == "processes":
        for request in requests:
            _give_up(request, "Its examples need processes, and pictures use simulated ranks.")
        return
    drawn: dict[int, list[Picture]] = {}

    def keep(line: int, *named: tuple[str, Any]) -> None:
        drawn[line] = [x if isinstance(x, Picture) else show(x, name=name) for name, x in named]

    examples = [each for each in transcript.examples if each.line < (requests[-1].line or 0)]
    for request in requests:
        named = "".join(f", ({text!r}, ({text}))" for text in request["expressions"])
        examples.append(Example(request.line or 0, f"__picture__({request.line}{named})\n", ""))
    examples.sort()
    outcomes = run_simulated(
        replace(transcript, examples=examples), world_size, {"__picture__": keep}
    )
    errors = {examples[each.position].line: each.exception for each in outcomes if each.exception}
    for request in requests:
        if request.line in errors:
            _give_up(request, errors[request.line].strip())
        else:
            request.replace_self(_nodes(drawn[request.line or 0]))


def _nodes(pictures: list[Picture]) -> list[nodes.Node]:
    svg = "".join(picture._repr_html_() for picture in pictures)
    text = "\n\n".join(map(str, pictures))
    html = nodes.raw("", f'<div class="picture" style="{_ROW}">{svg}</div>', format="html")
    plain = nodes.literal_block(text, text, language="text")
    return [html, addnodes.only("", plain, expr="not html")]


def _give_up(request: _Request, reason: str) -> None:
    _logger.warning("Cannot draw this picture. %s", reason, location=request, type="picture")
    request.replace_self([])
