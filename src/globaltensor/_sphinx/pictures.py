"""The ``picture`` directive, which draws global tensors by running the page's own examples."""

import ast
from collections import defaultdict
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

from globaltensor._gate.examples import Example, MalformedExampleError, Transcript, rank_setup
from globaltensor._gate.finding import read_page
from globaltensor._gate.grouping import parse
from globaltensor._gate.judging import Judge
from globaltensor._gate.running import Recorder, run_transcript
from globaltensor._live.notation import rank_count
from globaltensor._live.ranks import RanksLost, SimulatedRanks
from globaltensor._tools.costing.timeline import Timeline
from globaltensor._tools.pictures.picture import Picture, show

_logger = logging.getLogger(__name__)

# A string is a sign between pictures.
_Part = Picture | Timeline | str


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
    app.add_config_value("picture_rank_setup", "", "env", types=[str])
    app.add_directive("picture", _PictureDirective)
    app.connect("doctree-read", _draw_page)
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def _draw_page(app: Sphinx, page: nodes.document) -> None:
    by_file = defaultdict(list)
    for request in page.findall(_Request):
        by_file[request.source or ""].append(request)
    for path, requests in by_file.items():
        try:
            transcripts = parse(read_page(Path(path), app.config.source_encoding), path)
        except (OSError, MalformedExampleError) as error:
            for request in requests:
                _give_up(request, str(error))
            continue
        owners = {x.line: at for at, each in enumerate(transcripts) for x in each.checked}
        by_transcript = defaultdict(list)
        for request in requests:
            if above := [line for line in owners if line < (request.line or 0)]:
                by_transcript[owners[max(above)]].append(request)
            else:
                _give_up(request, "There is no example above it.")
        for at, own in by_transcript.items():
            try:
                _draw(transcripts[at], own, app.config)
            except (RanksLost, ValueError) as error:
                for request in own:
                    _give_up(request, str(error))


def _draw(transcript: Transcript, requests: list[_Request], config: Config) -> None:
    """Run the examples, with one more at the line of each picture."""
    if transcript.backend == "processes":
        raise ValueError("Its examples need processes, and pictures use simulated ranks.")
    drawn: dict[int, list[_Part]] = {}

    def keep(line: int, *named: tuple[str, Any]) -> None:
        drawn[line] = [x if isinstance(x, _Part) else show(x, name=name) for name, x in named]

    shown = [each for each in transcript.checked if each.line < (requests[-1].line or 0)]
    for request in requests:
        named = "".join(f", ({text!r}, ({text}))" for text in request["expressions"])
        shown.append(Example(request.line or 0, f"__picture__({request.line}{named})\n"))
    examples = [
        *rank_setup(config.picture_rank_setup, "picture_rank_setup"),
        *(each for each in transcript.examples if each.kind == "testsetup"),
        *sorted(shown, key=lambda each: each.line),
        *(each for each in transcript.examples if each.kind == "testcleanup"),
    ]
    transcript, recorder = replace(transcript, examples=examples), Recorder()
    judge = Judge(transcript, rank_count(str(transcript.ranks or config.picture_ranks)))
    task = partial(run_transcript, transcript, None, [{"__picture__": keep}] * judge.world_size)
    SimulatedRanks(judge.world_size).run_afresh(task, recorder)
    errors = {x.position: x.exception.strip() for x in recorder.observations if judge.is_broken(x)}
    pictures = {at for at, each in enumerate(examples) if each.source.startswith("__picture__")}
    for request, position in zip(requests, sorted(pictures), strict=True):
        # After an unexpected exception, a variable may be left with an older value.
        if above := [at for at in errors if at < position and at not in pictures]:
            _give_up(request, f"Line {examples[min(above)].line} has raised {errors[min(above)]}")
        elif position in errors or request.line not in drawn:
            _give_up(request, errors.get(position, "An example above it skips the page."))
        else:
            request.replace_self(_nodes(drawn[request.line or 0], request["expressions"]))


def _nodes(parts: list[_Part], expressions: list[str]) -> list[nodes.Node]:
    # A sign stays with the picture after it when the row wraps.
    groups, signs = [], ""
    for part in parts:
        if isinstance(part, str):
            signs += f'<span class="sign">{escape(part)}</span>'
        else:
            groups.append(f"<div>{signs}{part._repr_html_()}</div>")
            signs = ""
    text = "\n\n".join(map(str, parts))
    html = f'<div class="picture">{"".join(groups)}{signs}</div>'
    plain = nodes.literal_block(text, text, language="text")
    return [
        nodes.raw("", html, format="html", expressions=expressions),
        addnodes.only("", plain, expr="not html"),
    ]


def _give_up(request: _Request, reason: str) -> None:
    _logger.warning("Cannot draw this picture. %s", reason, location=request, type="picture")
    request.replace_self([])
