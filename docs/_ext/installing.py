"""Directives for the install page.

``wheel`` builds the checkout's wheel, offers it, and shows the command that installs it.
``wheel-command`` shows only that command, with the extras that are its argument.
``repository`` links to the repository that the site's host names, or else shows its content.
"""

import os
import re
import shlex
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from docutils import nodes
from hatchling.builders.wheel import WheelBuilder
from sphinx import addnodes
from sphinx.util.docutils import SphinxDirective

_CHECKOUT = Path(__file__).parents[2]
# Nothing in it means anything to a shell, and it has no room for credentials.
_PLAIN_URL = re.compile(r"https?://[\w.-]+(:\d+)?(/[\w.~%-]+)+", re.ASCII)


def repository_url(environment):
    """Return the repository's web address, or None if the host names none that can be shown."""
    address = environment.get("READTHEDOCS_GIT_CLONE_URL") or "{}/{}".format(
        environment.get("GITHUB_SERVER_URL", ""), environment.get("GITHUB_REPOSITORY", "")
    )
    if "://" not in address:  # as in git@host:owner/name.git
        address = re.sub(r"^([^/]+):/?", r"ssh://\1/", address)
    try:
        parts = urlsplit(address)
        port = f":{parts.port}" if parts.port else ""
    except ValueError:
        return None
    # A later @ is the end of a password, whose start would be taken for the host.
    if not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        return None
    is_web = parts.scheme in ("http", "https")
    site = f"{parts.scheme}://{parts.hostname}{port}" if is_web else f"https://{parts.hostname}"
    url = site + parts.path.rstrip("/").removesuffix(".git")
    return url if _PLAIN_URL.fullmatch(url) else None


@cache
def _built_wheel(folder):
    (path,) = WheelBuilder(str(_CHECKOUT)).build(directory=str(folder), versions=["standard"])
    return Path(path)


def _pip_install(requirement):
    text = f"$ pip install {shlex.quote(requirement)}"
    return nodes.literal_block(text, text, language="console")


class WheelCommand(SphinxDirective):
    required_arguments = 1

    def run(self):
        return [_pip_install(f"./{self.wheel().name}[{self.arguments[0]}]")]

    def wheel(self):
        self.env.note_reread()  # any file of the package may have changed
        return _built_wheel(self.env.doctreedir / "wheel")


class Wheel(WheelCommand):
    required_arguments = 0

    def run(self):
        wheel = self.wheel()
        target = f"/{os.path.relpath(wheel, self.env.srcdir)}"
        link = addnodes.download_reference("", "", nodes.literal("", wheel.name), reftarget=target)
        offer = nodes.paragraph("", "Download ", link)
        offer += nodes.Text(f" ({wheel.stat().st_size / 1000:.0f} kB), and run this in its folder:")
        return [offer, _pip_install(f"./{wheel.name}")]


class Repository(SphinxDirective):
    has_content = True

    def run(self):
        self.env.note_reread()
        if not (url := repository_url(os.environ)):
            return self.parse_content_to_nodes()
        offer = nodes.paragraph("", "The source is at ", nodes.reference("", url, refuri=url))
        offer += nodes.Text(". To install its newest commit, which may be ahead of these pages:")
        return [offer, _pip_install(f"git+{url}")]


def setup(app):
    app.add_directive("repository", Repository)
    app.add_directive("wheel", Wheel)
    app.add_directive("wheel-command", WheelCommand)
    return {"parallel_read_safe": True}
