"""The built site, served on loopback to headless Chromium. ``tox -e browser`` builds it first."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from built_site import PAGES, SITE
from playwright.sync_api import sync_playwright


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *details):
        pass


@pytest.fixture(scope="session")
def origin():
    assert PAGES, f"There is no site in {SITE}. Run `tox -e browser`."
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def problems():
    return []


@pytest.fixture
def page(browser, origin, problems):
    """A tab that notes its errors in ``problems``, and can reach nothing but the site."""

    def refuse(route):
        problems.append(f"request for {route.request.url}")
        route.abort()

    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(base_url=origin, permissions=permissions) as context:
        context.set_default_timeout(20_000)
        context.route(lambda url: not url.startswith(origin), refuse)
        tab = context.new_page()
        tab.on("pageerror", lambda error: problems.append(str(error)))
        tab.on("console", lambda note: note.type == "error" and problems.append(repr(note)))
        yield tab
