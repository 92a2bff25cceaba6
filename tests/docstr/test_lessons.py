"""Each lesson downloads as a notebook and a script, which run and judge the student's answers."""

import contextlib
import doctest
import io
import re
import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from documents import JUPYTER_FOLDERS, sphinx_build
from jupyter_client.manager import KernelManager

from globaltensor.__main__ import main

ROOT = Path(__file__).parents[2]
TUTORIALS = ROOT / "docs" / "tutorials"
LESSONS = sorted(path.stem for path in TUTORIALS.glob("*.rst") if path.stem != "index")
BLANK = re.compile(r"# Your answer to exercise \d:\n(?:.+\n?)+")
LESSON = """\
A lesson
========

Some *text*, with ``code``.

>>> import globaltensor as flow
>>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
>>> x.shape, x.ndim
(torch.Size([4]), 1)
>>> x + flow.ones(4)
Traceback (most recent call last):
RuntimeError: ...

.. picture:: x, "+", flow.show(x, to=flow.sbp.broadcast)

.. exercise::

   Set ``size``.

   .. answer::

      >>> size = 16

   >>> size + 0 == x.nbytes
   True
"""


def build(source, name, out):
    """Build one page with the site's settings. Return its HTML, and the warnings."""
    settings = runpy.run_path(str(ROOT / "conf.py"))
    extensions = ["globaltensor.sphinx", "example_runs", "exercises", "lesson_downloads"]
    assert set(extensions) <= set(settings["extensions"])
    overrides = {"extensions": extensions, "root_doc": name, "include_patterns": [f"{name}.rst"]}
    warnings = sphinx_build(source, out, **overrides)
    return (out / f"{name}.html").read_text(), warnings


def run_script(path, text):
    """Run it with the command in its first line, and return what rank 0 prints."""
    path.write_text(text, encoding="utf-8")
    *arguments, name = re.match(r'""".*: globaltensor (.*)"""', text)[1].split()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*arguments, str(path.with_name(name))]) == 0
    return "\n".join(re.findall(r"^\[rank 0\] (.*)", output.getvalue(), re.MULTILINE))


def verdicts(output):
    return re.findall(r"Exercise \d (.*)", output)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in JUPYTER_FOLDERS:
            patch.setenv(variable, str(tmp_path_factory.mktemp("jupyter")))
        manager = KernelManager()
        manager.start_kernel()
        yield manager
        manager.shutdown_kernel()


def run_notebook(notebook, kernel):
    client = nbclient.NotebookClient(notebook, km=kernel)
    try:
        return [output for cell in client.execute().cells for output in cell.get("outputs", ())]
    finally:
        client.kc.stop_channels()


def test_the_course_lists_its_lessons_in_the_order_of_their_numbers():
    listed = re.findall(r"^   (\w+)$", (TUTORIALS / "index.rst").read_text(), re.MULTILINE)
    assert sorted(listed) == LESSONS
    numbers = [(TUTORIALS / f"{name}.rst").read_text().partition(".")[0] for name in listed]
    assert numbers == [str(number + 1) for number in range(len(LESSONS))]


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_has_its_parts_and_its_downloads_work(name, tmp_path, kernel):
    page = (TUTORIALS / f"{name}.rst").read_text(encoding="utf-8")
    headings = re.findall(r"(.*)\n---+\n", page)
    assert headings[-2:] == ["Recap", "Exercises"]
    assert any(re.match("What .*costs", heading) for heading in headings)
    assert (count := page.count(".. exercise::")) in (2, 3)

    html, _ = build(TUTORIALS, name, tmp_path)
    assert re.findall(r'download href="(.*?)"', html) == [f"{name}.ipynb", f"{name}.py"]
    assert "*" not in re.sub(r"(?s)<(pre|code|svg)\b.*?</\1>", "", html), "Markup is left over."
    notebook = nbformat.read(tmp_path / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    outputs = run_notebook(notebook, kernel)
    as_handed_out = verdicts("".join(each.get("text", "") for each in outputs))
    assert len(as_handed_out) >= count
    assert "is right." not in as_handed_out
    pictures = sum("image/svg+xml" in each.get("data", {}) for each in outputs)
    assert pictures == html.count("<svg")

    text = "".join(cell.source for cell in notebook.cells)
    answers = (
        "".join(re.findall(r"```python\n(.*?)```", folded, re.DOTALL))
        for folded in re.findall(r"<details>.*?</details>", text, re.DOTALL)
    )
    script = tmp_path / f"{name}.py"
    printed = run_script(script, BLANK.sub(lambda _: next(answers), script.read_text("utf-8")))
    assert verdicts(printed) == ["is right."] * count
    for example in doctest.DocTestParser().get_examples(page.partition("\nRecap\n")[0]):
        for line in re.findall("(?<=Error: ).*" if example.exc_msg else ".+", example.want):
            if not re.search(r"^\[ranks? [1-9]|\.\.\.", line):
                assert line.removeprefix("[rank 0] ") in printed


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("size = ...", "has no answer yet."),
        ("size = 16", "is right."),
        ("size = 17", "is not right yet."),
        ("size = '16'", "is not right yet. Its check raised TypeError: can only concatenate str"),
    ],
)
def test_an_exercise_judges_the_students_own_answer(tmp_path, answer, verdict):
    (tmp_path / "lesson.rst").write_text(LESSON)
    _, warnings = build(tmp_path, "lesson", tmp_path / "out")
    assert "lesson.rst" not in warnings
    script = tmp_path / "out" / "lesson.py"
    text = script.read_text()
    assert "# Some *text*, with `code`." in text
    printed = run_script(script, text.replace("size = ...", answer))
    assert verdicts(printed)[0].startswith(verdict)
    assert "(torch.Size([4]), 1)\nRuntimeError: add got a global tensor" in printed
    assert "x: shape (4,)" in printed
    assert "rank 0 -> rank 1" in printed


def test_an_exercise_without_a_check_is_refused(tmp_path):
    (tmp_path / "lesson.rst").write_text(LESSON.partition("   >>> size + 0")[0])
    _, warnings = build(tmp_path, "lesson", tmp_path / "out")
    assert "An exercise needs an answer, and then examples that end in True." in warnings
