"""Run ``sphinx-build`` as if only the package and its ``docs`` extra were installed.

A hosted build has no more than that. A second environment would cost another install of torch.
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def add_all(requirements: list[str], extra: str, found: set[tuple[str, str]]) -> None:
    """Add to ``found`` the distributions that ``extra`` requires, and all that those need."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for each in requirement.extras or [""]:
                if (key := (canonicalize_name(requirement.name), each)) not in found:
                    found.add(key)
                    add_all(metadata.requires(requirement.name) or [], each, found)


if __name__ == "__main__":
    # The metadata of an editable install does not follow changes to this file.
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    found = {("globaltensor", "")}
    add_all([*project["dependencies"], *project["optional-dependencies"]["docs"]], "", found)
    allowed = {name for name, _ in found}
    for module, distributions in metadata.packages_distributions().items():
        if allowed.isdisjoint(map(canonicalize_name, distributions)) and module.isidentifier():
            sys.modules.setdefault(module, None)  # importing it now raises

    from sphinx.cmd.build import main

    sys.exit(main(sys.argv[1:]))
