"""The ``answer`` directive, whose content is folded until the reader opens it."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

_OPENING = '<details class="answer"><summary>Answer</summary>'


class Answer(SphinxDirective):
    has_content = True

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        return [
            nodes.raw("", _OPENING, format="html", folds=True),
            *self.parse_content_to_nodes(),
            nodes.raw("", "</details>", format="html", folds=True),
        ]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("answer", Answer)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
