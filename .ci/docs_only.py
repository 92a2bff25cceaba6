"""Run ``sphinx-build`` as if only the package and its ``docs`` extra were installed.

A hosted build has no more than that. A second environment would cost another install of torch.
"""

import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed_by(name: str, extra: str, found: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Add a distribution with one of its extras, and all that it needs, to ``found``."""
    if (key := (canonicalize_name(name), extra)) not in found:
        found.add(key)
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                for each in requirement.extras or [""]:
                    needed_by(requirement.name, each, found)
    return found


if __name__ == "__main__":
    allowed = {name for name, _ in needed_by("globaltensor", "docs", set())}
    for module, distributions in metadata.packages_distributions().items():
        if allowed.isdisjoint(map(canonicalize_name, distributions)) and module.isidentifier():
            sys.modules.setdefault(module, None)  # importing it now raises

    from sphinx.cmd.build import main

    sys.exit(main(sys.argv[1:]))
