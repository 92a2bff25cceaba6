"""Points ``[source]`` links at the definition of a public name.

Public objects carry their public module and name, under which Sphinx would find no source.
"""

import sys
from functools import cache

from sphinx.pycode import ModuleAnalyzer


@cache
def _definitions():
    """Return the module and the name under which each class or function is defined."""
    found = {}
    for path, module in list(sys.modules.items()):
        if path.startswith("globaltensor.") and module.__name__ == path:
            analyzer = ModuleAnalyzer.for_module(path)
            analyzer.find_tags()
            for name in analyzer.tags.keys() & vars(module).keys():
                found[id(vars(module)[name])] = path, name
    return found


def _defining_module(app, module, name):
    target = getattr(sys.modules.get(module), name.partition(".")[0], None)
    return _definitions().get(id(target), (None, None))[0]


def _source_with_public_names(app, path):
    if path not in {module for module, _ in _definitions().values()}:
        return None
    analyzer, members = ModuleAnalyzer.for_module(path), vars(sys.modules[path])
    tags = {}
    for name, place in analyzer.tags.items():
        head, dot, rest = name.partition(".")
        tags[getattr(members.get(head), "__name__", head) + dot + rest] = place
    return analyzer.code, tags


def setup(app):
    app.connect("viewcode-follow-imported", _defining_module)
    app.connect("viewcode-find-source", _source_with_public_names)
    return {"parallel_read_safe": True}
