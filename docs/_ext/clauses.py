"""Numbered clauses, their examples, and the role that cites a clause.

A clause and the example with its number link to each other::

    .. clause:: 4.1 A title

    .. clause-example:: 4.1

    As :clause:`4.1` says, ...

The build is nitpicky, so a number that leads nowhere fails it.
"""

from docutils import nodes
from sphinx import addnodes
from sphinx.roles import XRefRole


class Citation(XRefRole):
    def process_link(self, env, refnode, has_explicit_title, title, target):
        return title if has_explicit_title else f"§{title}", target


def _link(kind, number, text):
    label = nodes.inline(text=text)
    return addnodes.pending_xref("", label, refdomain="std", reftype=kind, reftarget=number)


def _clause_heading(env, text, heading):
    number, _, title = text.partition(" ")
    heading += addnodes.desc_name(text=f"§{number} {title}")
    heading += nodes.Text(" ")
    heading += _link("clause-example", number, "[example]")
    return number


def _example_heading(env, number, heading):
    heading += addnodes.desc_name(text="Example of ")
    heading += _link("clause", number, f"§{number}")
    return number


def setup(app):
    app.add_object_type("clause", "clause", parse_node=_clause_heading)
    app.add_object_type("clause-example", "clause-example", parse_node=_example_heading)
    app.add_role_to_domain("std", "clause", Citation(innernodeclass=nodes.inline), override=True)
    app.add_css_file("clauses.css")
    return {"parallel_read_safe": True}
