"""The directive ``signature-tables``, which shows the rules of one file of ``_rules/tables``.

The first argument is the file. The others are the functions that most readers look for, which stay
in view while the rest are folded::

    .. signature-tables:: products matmul linear

Each name gets an anchor, and the role ``:operator:`` links to it.
"""

import pkgutil
from importlib import import_module
from typing import NamedTuple

import torch
from docutils import nodes
from sphinx import addnodes
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from globaltensor._rules import tables
from globaltensor._tools.signatures import WORKERS, signatures_as_text
from globaltensor._torch_private import overloads

_FAMILIES = [each.name for each in pkgutil.iter_modules(tables.__path__)]
_WORKS_FOR_A_FUNCTION = {worker for workers in WORKERS.values() for worker in workers}
# Users write these as x[1:3] and x[indices].
_SUBSCRIPTS = "slice", "index"


class _Names(NamedTuple):
    # Functions that have the same operators are listed together.
    functions: list[list[str]]
    internal: list[str]


def _names_in(family):
    rules = import_module(f"{tables.__name__}.{family}").RULES
    qualified = (overloads(op)[0].name().partition(".")[0] for rule in rules for op in rule.ops)
    by_workers, internal = {}, []
    for operator in dict.fromkeys(name.removeprefix("aten::") for name in qualified):
        if operator not in WORKERS and _is_documented(operator):
            by_workers[operator,] = [operator]
        elif operator not in _WORKS_FOR_A_FUNCTION:
            internal.append(operator)
        for function, workers in WORKERS.items():
            if workers[-1] == operator:
                by_workers.setdefault(workers, []).append(function)
    return _Names(sorted(by_workers.values()), sorted(internal, key=lambda x: x.lstrip("_")))


def _is_documented(name):
    owners = torch, torch.Tensor, torch.nn.functional
    found = (getattr(owner, each, None) for owner in owners for each in (name, f"{name}_"))
    is_for_users = not name.startswith(("_", "unsafe_")) and not name.endswith("_with_indices")
    return name in _SUBSCRIPTS or (is_for_users and any(x and x.__doc__ for x in found))


class SignatureTables(SphinxDirective):
    required_arguments = optional_arguments = 1
    final_argument_whitespace = True

    def run(self):
        family, favourites = self.arguments[0], " ".join(self.arguments[1:]).split()
        if family not in _FAMILIES:
            raise self.error(f"There is no file {family}.py in _rules/tables.")
        self.env.note_reread()  # the tables come from code all over the package
        self.env.current_document.setdefault("operator_families", set()).add(family)
        functions, internal = _names_in(family)
        by_name = {name: names for names in functions for name in names}
        if unknown := [name for name in favourites if name not in by_name]:
            raise self.error(f"{family}.py has no rule for {unknown[0]}.")
        in_view = [by_name[name] for name in favourites]
        others = [names for names in functions if names not in in_view]
        return [
            *self._tables(in_view),
            *self._links("Also: " if in_view else "Functions: ", others),
            *_folded("Their tables", self._tables(others)),
            *_folded(
                f"Backward and internal operators ({len(internal)})",
                self._tables([[name] for name in internal]),
            ),
        ]

    def _tables(self, groups):
        boxes = [self._table(names) for names in groups]
        return [nodes.container("", *boxes, classes=["signature-tables"])] if boxes else []

    def _table(self, names):
        heading = nodes.rubric()
        for name in names:
            anchor = name.rpartition("::")[2]
            self.env.domains["std"].note_object("operator", name, anchor, self.get_location())
            link = nodes.reference("", "", nodes.literal("", name), refid=anchor)
            heading += [nodes.inline("", "", link, ids=[anchor]), nodes.Text(" ")]
        table = nodes.literal_block(names[0])  # Sphinx highlights a block whose source is its text
        for line in signatures_as_text(names[0]).splitlines(keepends=True):
            is_signature = line.startswith(" ")
            table += nodes.Text(line) if is_signature else nodes.inline("", line, classes=["call"])
        return nodes.container("", heading, table)

    def _links(self, lead, groups):
        paragraph = nodes.paragraph("", lead, classes=["operator-names"])
        target = {"refdomain": "std", "reftype": "operator", "refdoc": self.env.docname}
        for name in sorted(name for names in groups for name in names):
            link = addnodes.pending_xref("", nodes.literal("", name), reftarget=name, **target)
            paragraph += [link, nodes.Text(" ")]
        return [paragraph] if groups else []


def _folded(summary, content):
    # A browser opens the fold when a link or a search in the page leads into it.
    opening = f'<details class="operators"><summary>{summary}</summary>'
    start, end = (nodes.raw("", text, format="html") for text in (opening, "</details>"))
    return [start, *content, end] if content else []


def _check_that_no_family_is_missing(app, doctree):
    shown = app.env.current_document.get("operator_families")
    for family in _FAMILIES if shown else ():
        if family not in shown:
            message = f"This page lacks `.. signature-tables:: {family}`."
            logging.getLogger(__name__).warning(message, location=app.env.docname)


def setup(app):
    app.add_crossref_type("operator", "operator", objname="operator")
    app.add_directive("signature-tables", SignatureTables)
    app.connect("doctree-read", _check_that_no_family_is_missing)
    return {"parallel_read_safe": True}
