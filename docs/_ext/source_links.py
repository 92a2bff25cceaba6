"""Points ``[source]`` links at the code that does the work, and adds the role ``:source:``.

Public objects carry their public module and name, under which Sphinx would find no source.
``:source:`_values/sbp.py``` links to a file of the package, which gets a page for that.
"""

import sys
from functools import cache
from pathlib import Path

from sphinx.pycode import ModuleAnalyzer
from sphinx.roles import XRefRole
from sphinx.util.nodes import make_refnode

import globaltensor

_PACKAGE = Path(globaltensor.__file__).parent
# Where the work is done, and the public names that only pass their arguments on to there.
_WRAPPERS = {
    "_nn.modules:module_to_global": "nn.Module.to_global",
    "_nn.modules:module_to_local": "nn.Module.to_local",
    "_state.state:State.gather": "Tensor.numpy Tensor.tolist",
    "_tensor.by_hand:barrier": "comm.barrier",
    "_tensor.by_hand:collective": """
        comm.all_gather comm.all_gather_into_tensor comm.all_reduce comm.all_to_all comm.broadcast
        comm.gather comm.reduce comm.reduce_scatter comm.reduce_scatter_tensor comm.scatter
    """,
    "_tensor.by_hand:recv": "comm.recv",
    "_tensor.by_hand:send": "comm.send",
    "_tensor.conversions:to_piece": "Tensor.to_local",
    "_tensor.creation:made_global": "empty full ones rand randint randn randperm tensor zeros",
    "_tensor.identity:check_meta_consistency": "Tensor.check_meta_consistency",
    "_tensor.identity:global_id": "Tensor.global_id",
    "_tensor.printing:describe": "Tensor.__repr__",
    "_tensor.requests:global_to_global": "Tensor.global_to_global global_to_global",
    "_tensor.requests:local_to_global": "Tensor.to_global Tensor.local_to_global local_to_global",
    "_tensor.templates:made_like": "new_empty new_full new_ones new_zeros",
    "_tensor.templates:new_tensor": "new_tensor",
}
_WORKERS = {
    f"globaltensor.{wrapper}": f"globaltensor.{worker}".split(":")
    for worker, wrappers in _WRAPPERS.items()
    for wrapper in wrappers.split()
}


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
    if worker := _WORKERS.get(f"{module}.{name}"):
        return worker[0]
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
    for wrapper, (module, worker) in _WORKERS.items():
        if module == path:
            # Sphinx asks for what follows the module that is current on the entry's page.
            parts = wrapper.split(".")
            tags |= {".".join(parts[at:]): analyzer.tags[worker] for at in range(1, len(parts))}
    return analyzer.code, tags


class SourceRole(XRefRole):
    def process_link(self, env, refnode, has_explicit_title, title, target):
        env.note_dependency(_PACKAGE / target)
        return title, target


def _link_to_file(app, env, node, text):
    file = _PACKAGE / node["reftarget"]
    if node["reftype"] != "source" or not file.is_file():
        return None
    parts = "globaltensor", *file.relative_to(_PACKAGE).with_suffix("").parts
    # viewcode has no public way to ask for a page. It makes one for each entry of this table.
    entry = file.read_text(encoding="utf-8"), {}, {}, "globaltensor"
    env._viewcode_modules.setdefault(".".join(parts), entry)
    return make_refnode(app.builder, node["refdoc"], "/".join(["_modules", *parts]), None, text)


def setup(app):
    app.add_role("source", SourceRole(warn_dangling=True))
    app.connect("missing-reference", _link_to_file)
    app.connect("viewcode-follow-imported", _defining_module)
    app.connect("viewcode-find-source", _source_with_public_names)
    return {"parallel_read_safe": True}
