"""The directive ``signature-tables``, which shows the table of every built-in rule."""

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

from globaltensor._tools.signatures import built_in_tables


class SignatureTables(SphinxDirective):
    def run(self):
        return [nodes.literal_block(text, text, language="text") for text in built_in_tables()]


def setup(app):
    app.add_directive("signature-tables", SignatureTables)
    return {"parallel_read_safe": True}
