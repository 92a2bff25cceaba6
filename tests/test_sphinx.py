"""The Sphinx extension, in a project of its own."""

import re

import pytest
from documents import sphinx_build

PAGE = """\
.. picture:: early

>>> import globaltensor as flow
>>> x = flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))

.. picture:: x, "<i>", x < 2

>>> x += 70
>>> 1 / 0
Traceback (most recent call last):
ZeroDivisionError: division by zero

.. note::

   .. picture:: flow.show(x, name="later")

.. picture:: x +

>>> # ranks: 3
>>> import globaltensor as flow
>>> y = flow.ones(1, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)

.. picture:: x
.. picture:: y

>>> # backend: processes
>>> z = 1

.. picture:: z

>>> # ranks: 2
>>> z = no_such_name

.. picture:: z
"""
MYST_PAGE = """\
# Title

```{testsetup}
everyone = flow.placement.all("cpu")
```

````{answer}
```pycon
>>> # ranks: 4
>>> x = flow.arange(4, placement=everyone, sbp=flow.sbp.split(0))
>>> bool(x.to_local())
[rank 0] False
[ranks 1-3] True
>>> del x  # xdoctest: +SKIP
```

```{picture} x
```
````
"""


def build(folder, builder, **settings):
    """Return the built page, and the warnings."""
    warnings = sphinx_build(folder, out := folder / "out", builder, **settings)
    return next(out.glob("index.[ht]*")).read_text(), warnings


def test_a_site_in_markdown_gets_colours_pictures_and_answers(tmp_path):
    (tmp_path / "index.md").write_text(MYST_PAGE)
    page, warnings = build(
        tmp_path,
        "html",
        extensions=["myst_parser", "sphinx.ext.doctest", "globaltensor.sphinx"],
        picture_rank_setup="import globaltensor as flow",
    )
    assert warnings == ""
    assert page.count('<div class="picture">') == page.count('<details class="answer">') == 1
    assert 'go-Label-Rank1">[ranks 1-3]</span>' in page
    assert "_static/globaltensor.css" in page
    assert ".go-Label-Rank1" in (tmp_path / "out/_static/globaltensor.css").read_text()


@pytest.mark.parametrize(
    ("builder", "extension"),
    [("html", "globaltensor.sphinx"), ("text", "globaltensor._sphinx.pictures")],
)
def test_sphinx_draws_from_the_examples_above(tmp_path, builder, extension):
    (tmp_path / "index.rst").write_text(PAGE)
    page, warnings = build(tmp_path, builder, extensions=[extension])
    assert page.count("<svg") == (4 if builder == "html" else 0)
    assert ('<span class="sign">&lt;i&gt;</span><div' if builder == "html" else " <i>\n") in page
    page = re.sub(r"<title.*?</title>|<text.*?</text>", "", page).replace("&lt;", "<")
    for title, values in [("x", "2 3"), ("x < 2", "False False"), ("later", "72 73")]:
        assert len(re.findall(rf"{title}: shape \(4,\)(?:.*\n){{4}}.*{values}", page)) == 1
    assert "rank 0 = rank 1 = rank 2" in page
    problems = dict(re.findall(r"index\.rst:(\d+): (.*)", warnings))
    reasons = {"1": "no example above", "17": "expression", "23": "NameError", "29": "processes"}
    reasons["34"] = "Line 32 has raised NameError"
    assert problems.keys() == reasons.keys()
    assert all(reason in problems[line] for line, reason in reasons.items())
