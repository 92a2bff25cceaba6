"""Corrections to the entries of the reference."""

from sphinx import addnodes

_BEFORE_OTHER_EXTENSIONS = 400


def _no_signature_for_constants(app, what, *details):
    # sbp.broadcast can be called, so sphinx-autodoc-typehints would give it a signature.
    return () if what == "data" else None


def _no_type_before_a_colon(app, what, name, target, options, lines):
    # Napoleon reads the first line of a property as "type: text". Give it an empty type.
    if what == "property" and lines:
        lines[0] = f": {lines[0]}"


def _no_return_type_for_classes(app, domain, kind, content):
    # It would be that of __init__.
    if kind == "class":
        for node in list(content.parent[0].findall(addnodes.desc_returns)):
            node.parent.remove(node)


def setup(app):
    app.connect("object-description-transform", _no_return_type_for_classes)
    app.connect("autodoc-process-signature", _no_signature_for_constants, _BEFORE_OTHER_EXTENSIONS)
    app.connect("autodoc-process-docstring", _no_type_before_a_colon, _BEFORE_OTHER_EXTENSIONS)
    return {"parallel_read_safe": True}
