"""The ``answer`` directive, whose content is folded until the reader opens it."""

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

_OPENING = (
    '<details class="answer" style="margin: 1em 0">'
    '<summary style="cursor: pointer; font-weight: 600">Answer</summary>'
)


class Answer(SphinxDirective):
    has_content = True

    def run(self):
        self.assert_has_content()
        return [
            nodes.raw("", _OPENING, format="html"),
            *self.parse_content_to_nodes(),
            nodes.raw("", "</details>", format="html"),
        ]


def setup(app):
    app.add_directive("answer", Answer)
    return {"parallel_read_safe": True}
