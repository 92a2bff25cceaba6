"""Markdown, brought into the form in which reStructuredText has its examples, line for line."""

import re
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.fence import make_fence_rule

_PROMPT = re.compile(r"[ \t\xa0]*>>>")
_TEST_DIRECTIVE = re.compile(r"\{(doctest|test(?:code|output|setup|cleanup))\}(.*)")
_CONTAINER = re.compile(r"\{(?!code|sourcecode)")
_INTERRUPTS = ["paragraph", "reference", "blockquote", "list"]


def without_markup(text: str, may_quote: bool, is_quoted: bool = False) -> list[str | None]:
    """Take the marks of lists and quotes off examples. A fence becomes None, or a directive.

    In a text that ``is_quoted``, as a block of code, only prompts count. Outside Markdown
    files no fence ``may_quote``, as there it could be the underline of a title.
    """
    lines: list[str | None] = [*re.split(r"\r\n?|\n", text)]
    if is_quoted:
        lines = ["" if (line or "").lstrip().startswith(".. ") else line for line in lines]
    for token in _parser().parse(text):
        if token.type not in ("fence", "examples") or token.map is None:
            continue
        (start, end), content = token.map, token.content.removesuffix("\n")
        body: list[str | None] = [*content.split("\n")] if token.content else []
        if token.type == "fence":
            opening = None
            if not is_quoted and (directive := _TEST_DIRECTIVE.match(token.info.strip())):
                opening = f".. {directive[1]}:: {directive[2]}"
                body = [f" {line}" for line in _with_colon_options(body)]
            elif body and (is_quoted or "{eval-rst}" not in token.info):
                is_code = token.markup[0] != ":" and not _CONTAINER.match(token.info.strip())
                body = without_markup(content, may_quote, is_quoted or (may_quote and is_code))
            body = [opening, *body, None]
        lines[start:end] = body[: end - start]
    return lines


def _with_colon_options(body: list[str | None]) -> list[str | None]:
    """MyST has two ways to write options, of which this leaves one."""
    if body[:1] != ["---"] or "---" not in body[1:]:
        return body
    end = body.index("---", 1)
    return [":yaml:", *(f":{line}" for line in body[1:end]), "", *body[end + 1 :]]


@cache
def _parser() -> MarkdownIt:
    # Examples also stand in HTML comments, and docstrings are indented as a whole.
    parser = MarkdownIt().disable(["code", "html_block", "lheading", "inline"])
    colons = make_fence_rule(markers=(":",), disallow_marker_in_info=())
    parser.block.ruler.before("fence", "colon_fence", colons, {"alt": _INTERRUPTS})
    parser.block.ruler.before("fence", "examples", _bare_examples, {"alt": _INTERRUPTS})
    return parser


def _bare_examples(state: StateBlock, start: int, limit: int, silent: bool) -> bool:
    """A block rule for examples without a fence, which Markdown takes for three quotations."""
    if not _PROMPT.match(state.src, state.bMarks[start] + state.tShift[start], state.eMarks[start]):
        return False
    if not silent:
        end = start + 1
        while end < limit and not state.isEmpty(end) and state.sCount[end] >= state.blkIndent:
            end += 1
        token = state.push("examples", "", 0)
        token.map, state.line = [start, end], end
        token.content = state.getLines(start, end, state.blkIndent, True)
    return True
