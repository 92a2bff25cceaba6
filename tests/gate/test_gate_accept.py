"""--doctest-accept changes what is wrong, and nothing else."""

import re
import shutil
from pathlib import Path

import pytest

# pytester forgets the modules that a run imports, and torch cannot be imported twice.
import globaltensor._gate.markdown
import globaltensor._gate.plugin  # noqa: F401

STARTER = Path(__file__).parents[2] / "docs" / "guides" / "starter"
SETUP = "doctest_rank_setup=import os; rank = int(os.environ['RANK'])"
BOTH = "[rank 0] 0\n[rank 1] 1"
TRACEBACK = "Traceback (most recent call last):"

# What is between « and | becomes what is between | and ». Q stands for three quotes.
FILES = {
    "labels.rst": f"A\n\n>>> rank\n«0|{BOTH}»\n>>> 1\n«{BOTH}|1»\n>>> pass«\n1|»\n>>> 2«|\n2»",
    "margin.rst": "::\n\n\t>>> print('a  \\n\\nb')  \n\ta \n«|\t<BLANKLINE>\n»\t«c|b»\n\nEnd.  \n",
    "ellipsis.rst": ">>> object(), 2\n(<object object at 0x...>, «1|2»)\n"
    ">>> print(*range(9), 'end', sep='\\n')\n0\n...\n8\n«stop|end»\n>>> 'true'\n'tr...'\n",
    "ellipsis_of_ranks.rst": ">>> object(), rank\n"
    "«|[rank 0] »(<object ...>, 0)\n«|[rank 1] (<object ...>, 1)\n»",
    "exception.rst": f">>> [][0]\n{TRACEBACK}\n  ...\n«KeyError|IndexError»: ...\n"
    f">>> raise KeyError\n{TRACEBACK}«|\nKeyError»\n",
    "like_a_prompt.rst": ">>> print('>>> 1')«|\n[rank 0] >>> 1\n[rank 1] >>> 1»\n",
    "blocks.rst": ".. testcode:: a\n\n  print('a\\n\\nb')\n\n"
    ".. testoutput:: a\n  :hide:\n\n  «x|a\n\n  b»\n\n"
    ".. testcode:: a\n\n  print(1)«|\n\n.. testoutput:: a\n\n  1»\n\n"
    ".. testcode::\n\n   print(2)\n\n.. testoutput::«|\n\n   2»\n\nEnd.\n",
    "left_out.rst": ".. doctest::\n   :skipif: rank == 1\n\n   >>> 5\n   «4|5»\n",
    "quoted.md": "> - ```pycon\n>   >>> rank«|\n>   [rank 0] 0\n>   [rank 1] 1»\n>   ```\n",
    "myst.md": "````{note}\n```{testcode}\nprint(1)\n```«|\n\n```{testoutput}\n1\n```»\n````\n"
    ":::{testcode}\nprint(2)\n:::\n:::{testoutput}\n«3|2»\n:::\n",
    "plain.py": "def f():\n    QÉ.\n\n    >>> \"\\\\n\"\n    «1|'\\\\n'»\n"
    "    >>> 2«|\n    2»Q  # end\n",
    "raw.py": "rQ\n>>> '\\n'\n«1|'\\n'»\nQ\n",
    "first_line.py": "class A:\n    '''>>> str()«|\n\\'\\'»'''\n",
    "triple.py": "Q\n>>> print(chr(34) * 3)\n«1|\\Q»\nQ\n",
    "attached.py": "from globaltensor import add_docstr\ndef f(): pass\ndef g(): pass\n"
    "add_docstr(\n  f,\n  QText.\n\n  >>> rank\n  «0|[rank 0] 0\n  [rank 1] 1»\n  Q,\n)\n"
    "add_docstr(g, fQ{g.__name__}\n    >>> dict()\n    «1|{{}}»\n    Q)\n",
}
UNFIT = {
    "one_line.py": '">>> 1\\n2"',
    "template.py": "import globaltensor\ndef f(): pass\n"
    'globaltensor.add_docstr(f, """{}\n>>> dict(a=1)\n""".format("f"))',
    "comment.md": "<!--\n>>> pass\n-->\n",
    "groups.rst": ".. testsetup:: a\n\n  x = 1\n\n.. testsetup:: b\n\n  x = 2\n\n"
    ".. doctest:: a, b\n\n  >>> x\n  1\n",
}


def versions(text):
    before = after = ""
    for part in text.replace("Q", '"""').split("»"):
        same, _, change = part.partition("«")
        old, _, new = change.partition("|")
        before, after = before + same + old, after + same + new
    return before, after


def gate(pytester, *arguments):
    return pytester.runpytest("--doctest-ranks=2", "-o", SETUP, *arguments)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_files_are_rewritten_in_place(pytester, newline, encoding):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    for name, text in FILES.items():
        (pytester.path / name).write_bytes(saved(versions(text)[0]))
        (pytester.path / name).chmod(0o754)
    result = gate(pytester, "--doctest-accept")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["labels.rst: rewrote 4 outputs"])
    for name, text in FILES.items():
        assert (pytester.path / name).read_bytes() == saved(versions(text)[1]), name
        assert (pytester.path / name).stat().st_mode & 0o777 == 0o754
    # This process still knows the texts that the first run has attached.
    assert gate(pytester, "--ignore=attached.py").ret == 0


def test_report_can_be_pasted(pytester):
    pytester.makefile(".rst", page=">>> print(rank // 3, '', sep='\\n')")
    report = gate(pytester, "--doctest-ranks=4").stdout.str()
    pasted = report.partition("paste this:\n")[2].partition("\n=")[0]
    assert pasted.startswith("[ranks 0-2] 0\n[ranks 0-2] <BLANKLINE>\n[rank 3] 1")
    pytester.makefile(".rst", page=f">>> print(rank // 3, '', sep='\\n')\n{pasted}")
    gate(pytester, "--doctest-ranks=4").assert_outcomes(passed=1)


def test_what_is_not_a_matter_of_text_still_fails(pytester):
    page = pytester.makefile(".rst", raises=">>> 1\n>>> y = 1 / rank\n>>> 'y' in dir()")
    for name, text in UNFIT.items():
        (pytester.path / name).write_text(text)
    result = gate(pytester, "--doctest-accept")
    result.assert_outcomes(failed=5, passed=1)
    result.stdout.fnmatch_lines(["*cannot be written into the file*", "*unexpected exception*"])
    assert page.read_text() == ">>> 1\n1\n>>> y = 1 / rank\n>>> 'y' in dir()"
    assert {name: (pytester.path / name).read_text() for name in UNFIT} == UNFIT


def test_file_that_has_changed_meanwhile_is_left_alone(pytester):
    text = ">>> import pathlib; pathlib.Path('page.rst').write_text('new')"
    page = pytester.makefile(".rst", page=text)
    result = gate(pytester, "--doctest-accept")
    result.stdout.fnmatch_lines(["page.rst: NOT rewritten, as it has changed*"])
    assert (result.ret, page.read_text()) == (pytest.ExitCode.TESTS_FAILED, "new")


def test_failed_write_leaves_the_file_whole(pytester, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text(">")
        raise OSError("the disk is full")

    page = pytester.makefile(".rst", page=">>> 1")
    before = set(pytester.path.iterdir())
    monkeypatch.setattr("pathlib.Path.write_bytes", fill_the_disk)
    assert gate(pytester, "--doctest-accept", "-p", "no:cacheprovider").ret == 1
    assert (page.read_text(), set(pytester.path.iterdir())) == (">>> 1", before)


def test_link_stays_a_link(pytester):
    target = pytester.makefile(".text", target=">>> 1")
    (pytester.path / "page.rst").symlink_to(target)
    gate(pytester, "--doctest-accept").assert_outcomes(passed=1)
    assert target.read_text() == ">>> 1\n1"


def test_the_guides_first_project(pytester):
    shutil.copytree(STARTER, pytester.path, dirs_exist_ok=True)
    module = pytester.path / "averages.py"
    whole = module.read_text()
    module.write_text(re.sub(r"(?m)^ +(\[rank|5\.0).*\n", "", whole))
    pytester.runpytest().assert_outcomes(failed=1)
    pytester.runpytest("--doctest-accept").assert_outcomes(passed=1)
    assert module.read_text() == whole
