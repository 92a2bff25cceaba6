"""Sphinx builds and Jupyter kernels that leave nothing outside a test's own folder."""

import io

from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

JUPYTER_FOLDERS = "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"


def sphinx_build(source, out, builder="html", **settings):
    """Build with no conf.py, and return the warnings."""
    warnings = io.StringIO()
    with docutils_namespace():
        Sphinx(source, None, out, out / ".doctrees", builder, settings, None, warnings).build()
    return warnings.getvalue()
