"""Where the built site is, and the screen that it must fit."""

from pathlib import Path

SITE = Path(__file__).parents[2] / "build" / "site"
PAGES = sorted(path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html"))
PHONE = {"width": 360, "height": 740}
OPEN_FOLDS = "document.querySelectorAll('details').forEach((fold) => { fold.open = true })"
