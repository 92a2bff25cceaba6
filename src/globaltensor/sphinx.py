"""The Sphinx extension. Add ``"globaltensor.sphinx"`` to ``extensions`` in ``conf.py``."""

from importlib.resources import files as _files
from typing import Any as _Any

__all__ = ["setup"]


def setup(app: _Any) -> dict[str, bool]:
    """Sphinx calls this. It adds the ranks' colours, ``picture`` and ``answer``."""
    for part in "answers", "highlighting", "pictures":
        app.setup_extension(f"globaltensor._sphinx.{part}")
    static = str(_files("globaltensor._sphinx") / "static")

    def add_static_folder(_: _Any, config: _Any) -> None:
        config.html_static_path = [static, *config.html_static_path]

    app.connect("config-inited", add_static_folder)
    app.add_css_file("globaltensor.css")
    return {"parallel_read_safe": True, "parallel_write_safe": True}
