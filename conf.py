"""Sphinx settings. Build with ``sphinx-build -W -c . docs build/site``."""

import sys
import warnings
from importlib import metadata
from pathlib import Path

_OWN_EXTENSIONS = Path(__file__).parent / "docs" / "_ext"
sys.path.insert(0, str(_OWN_EXTENSIONS))
# The last sphinx-autodoc-typehints for Python 3.11 would print this for every docstring.
warnings.filterwarnings("ignore", ".*set_application", module="sphinx_autodoc_typehints")

project = "globaltensor"
version = release = metadata.version("globaltensor")

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_autodoc_typehints",
    "sphinx_copybutton",
    "globaltensor.sphinx",
    *sorted(path.stem for path in _OWN_EXTENSIONS.glob("*.py")),
]

# The site builds offline, so names from other projects stay plain text. Ours must all resolve.
nitpicky = True
nitpick_ignore_regex = [
    ("py:.*", r"(collections|contextlib|numpy|os|pathlib|torch|types|typing)\..*"),
    ("py:.*", r"bool|bytes|complex|dict|float|int|list|object|range|set|str|tuple|type"),
    ("py:.*", r"None|Ellipsis|(Attribute|FileNotFound|Index|Key|OS|Runtime|Type|Value)Error"),
    ("py:class", r"globaltensor\..*\.(AnyModule|Result|_Tensor)"),  # type variables
]

napoleon_numpy_docstring = False
always_use_bars_union = True
typehints_document_rtype = False
typehints_use_signature_return = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "globaltensor"
pygments_dark_style = "github-dark"
html_favicon = "docs/_static/favicon.svg"
html_static_path = ["docs/_static"]
html_css_files = ["site.css"]
html_js_files = ["copying.js"]
html_search_scorer = str(_OWN_EXTENSIONS / "search_scorer.js")
html_show_copyright = False

# Prompts, and output.
copybutton_exclude = ".gp, .go"
copybutton_selector = "div:not(.highlight-text) > div.highlight > pre"
