"""The ``exercise`` directive: a question, a folded answer, and examples that check any answer.

::

    .. exercise::

       How many bytes has ``x``? Call that ``size``.

       >>> import torch
       >>> x = torch.ones(6)

       .. answer::

          >>> size = 4 * 6

       >>> size == x.nbytes
       True

The check comes last, so that the gate runs it on the page's own answer. It must end in ``True``.
"""

from docutils import nodes
from sphinx.util.docutils import SphinxDirective


class Exercise(SphinxDirective):
    has_content = True

    def run(self):
        content = self.parse_content_to_nodes()
        folds = [at for at, node in enumerate(content) if node.get("folds")]
        check = content[folds[-1] + 1 :] if folds else []
        if len(folds) != 2 or len(check) != 1 or not check[0].astext().endswith("\nTrue"):
            raise self.error("An exercise needs an answer, and then examples that end in True.")
        number = self.env.new_serialno("exercise") + 1
        title = nodes.rubric(text=f"Exercise {number}")
        parts = [
            nodes.container("", title, *content[: folds[0]]),
            nodes.container("", *content[folds[0] : folds[1] + 1]),
            nodes.container("", nodes.paragraph(text="To check your own answer:"), *check),
        ]
        return [nodes.container("", *parts, classes=["exercise"], exercise=number)]


def setup(app):
    app.add_directive("exercise", Exercise)
    return {"parallel_read_safe": True}
