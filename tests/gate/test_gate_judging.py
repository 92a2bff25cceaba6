"""Parsing, running and judging, without pytest's collection."""

from functools import partial
from textwrap import dedent, indent

import pytest
import torch

import globaltensor as flow
from globaltensor._gate import grouping, reporting
from globaltensor._gate.examples import MalformedExampleError
from globaltensor._gate.judging import Judge
from globaltensor._gate.parsing import Text
from globaltensor._gate.running import Recorder, run_transcript
from globaltensor._live.ranks import SimulatedRanks
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent


def share(note):
    return current_world().share(Intent("share"), note)


def parse(text, path):
    return grouping.parse(Text("", text, path.endswith(".md")), path)


def run_simulated(transcript, ranks, variables):
    recorder = Recorder()
    SimulatedRanks(ranks).run_afresh(
        partial(run_transcript, transcript, None, [variables] * ranks), recorder
    )
    return recorder.observations


def reports(text, ranks=2, path="page.rst"):
    variables = {"rank": flow.env.get_rank, "world": current_world}
    variables |= {"flow": flow, "share": share, "Intent": Intent}
    transcripts = parse(dedent(text).removeprefix("\n"), path)
    assert transcripts
    return [
        report
        for each in transcripts
        for report in reporting.reports(
            Judge(each, ranks), run_simulated(each, ranks, variables)
        ).values()
    ]


TRACEBACK = "Traceback (most recent call last):"
TRUE = {
    "shared output": ">>> share(rank())\n(0, 1)",
    "labelled output": ">>> rank()\n[rank 0] 0\n[rank 1] 1",
    "labels in any order": ">>> print(rank(), 5, sep='\\n')\n"
    "[rank 1] 1\n[rank 0] 0\n[rank 0] 5\n[rank 1] 5",
    "range of ranks": ">>> print(1); rank()\n[ranks 0-1] 1\n[rank 0] 0\n[ranks 1] 1",
    "list of ranks": ">>> 1\n[ranks 0, 1] 1",
    "silent rank": ">>> if rank(): print('hi')\n[rank 1] hi",
    "blank line": ">>> if rank(): print('a\\n')\n[rank 1] a\n[rank 1] <BLANKLINE>",
    "unfinished line": ">>> print('a', end='')\na",
    "own variables": ">>> mine = rank()\n>>> _ = share(0)\n>>> mine\n[rank 0] 0\n[rank 1] 1",
    "own last value": ">>> rank()\n[rank 0] 0\n[rank 1] 1\n>>> share(0) and _\n"
    "[rank 0] 0\n[rank 1] 1",
    "values in a loop": ">>> for n in range(2):\n...     n\n0\n1",
    "no values in a function": ">>> def f():\n...     1\n>>> f()",
    "output around an exchange": ">>> print(rank()); share(1)\n"
    "[rank 0] 0\n[rank 0] (1, 1)\n[rank 1] 1\n[rank 1] (1, 1)",
    "exchange across examples": ">>> if rank() == 0: _ = share(0)\n>>> if rank(): share(1)\n"
    "[rank 1] (0, 1)",
    "exception": f">>> 1 / 0\n{TRACEBACK}\n  ...\nZeroDivisionError: division by zero",
    "exception on one rank": f">>> 1 // rank()\n[rank 0] {TRACEBACK}\n"
    "[rank 0] ZeroDivisionError: ...\n[rank 1] 1",
    "output, then exception": f">>> print(7); int('x')\n7\n{TRACEBACK}\nValueError: ...",
    "exception alone": f">>> print(7); int('x')\n{TRACEBACK}\nValueError: ...",
    "ignored detail": f">>> int('x')  # doctest: +IGNORE_EXCEPTION_DETAIL\n{TRACEBACK}\n"
    "some.ValueError: other",
    "syntax error": f">>> 1 +\n{TRACEBACK}\nSyntaxError: invalid syntax",
    "exit": f">>> raise SystemExit(3)\n{TRACEBACK}\nSystemExit: 3",
    "directive": ">>> [1, 2]  # doctest: +NORMALIZE_WHITESPACE\n[1,\n   2]",
    "expected deadlock": f">>> if rank(): share(0)\n[rank 1] {TRACEBACK}\n"
    "[rank 1] globaltensor.OutOfStepError: The ranks are out of step...",
    "inner simulation": ">>> flow.simulate(lambda: print(rank()), 3)\n"
    "[rank 0] 0\n[rank 1] 1\n[rank 2] 2\n[None, None, None]",
    "inner simulation that only prints": ">>> _ = flow.simulate(lambda: print(rank()), 3)\n"
    "[rank 0] 0\n[rank 1] 1\n[rank 2] 2",
    "source of a function": ">>> import inspect\n>>> def f():\n...     return 1\n"
    ">>> print(inspect.getsource(f), end='')\ndef f():\n    return 1",
    "blanks at line ends": ">>> print('a  \\nb') \na\nb \t",
    "tabs": "\t>>> if True:\n\t...\tprint('a\tb', len('\t'))\n        a\tb 1",
    "fence": "```pycon\n>>> 1\n1\n```\n~~~\n>>> print('```')\n```\n~~~",
}
FALSE = {
    "true of rank 0 only": ">>> rank()\n0",
    "true of rank 1 only": ">>> rank()\n1",
    "swapped": ">>> rank()\n[rank 0] 1\n[rank 1] 0",
    "unlisted rank speaks": ">>> rank()\n[rank 0] 0",
    "listed rank is silent": ">>> if rank(): 1\n[rank 0] 1\n[rank 1] 1",
    "ellipsis over another rank": ">>> rank()\n[rank 0] ...",
    "absent rank": ">>> rank()\n[rank 0] 0\n[rank 1] 1\n[rank 2] 2",
    "range with a rank that differs": ">>> rank()\n[ranks 0-1] 0",
    "range with an absent rank": ">>> 1\n[ranks 0-99999999999] 1",
    "backward range": ">>> pass\n[ranks 1-0] 1",
    "some lines labelled": ">>> print(rank()); 5\n[rank 0] 0\n[rank 1] 1\n5",
    "exception on too few ranks": f">>> 1 // rank()\n{TRACEBACK}\nZeroDivisionError: ...",
    "other exception": f">>> 1 / 0\n{TRACEBACK}\nValueError: division by zero",
    "other message": f">>> 1 / 0\n{TRACEBACK}\nZeroDivisionError: no",
    "other output before exception": f">>> print(7); int('x')\n8\n{TRACEBACK}\nValueError: ...",
    "ellipsis over an exception": ">>> print('ab'); 1 / 0\na...",
    "other type, detail ignored": ">>> 1 / 0  # doctest: +IGNORE_EXCEPTION_DETAIL\n"
    f"{TRACEBACK}\nValueError: x",
    "directive turned off": ">>> 'abc'  # doctest: -ELLIPSIS\n'a...'",
    "directive of an earlier example": ">>> 1  # doctest: +NORMALIZE_WHITESPACE\n1\n"
    ">>> [1, 2]\n[1,  2]",
}


@pytest.mark.parametrize("text", TRUE.values(), ids=TRUE)
def test_true_example_passes(text):
    assert reports(text) == []


@pytest.mark.parametrize("text", FALSE.values(), ids=FALSE)
def test_false_example_fails(text):
    assert len(reports(text)) == 1


def test_report_has_place_rank_and_diff():
    text = """
        Prose.

        >>> print("same", rank(), sep="\\n")
        same
        0
    """
    assert reports(text) == [
        "page.rst:3: failed on rank 1 of 2\n"
        '  | >>> print("same", rank(), sep="\\n")\n'
        "rank 1: output differs (- expected, + actual)\n"
        "    - same\n"
        "    - 0\n"
        "    + [rank 0] same\n"
        "    + [rank 0] 0\n"
        "    + [rank 1] same\n"
        "    + [rank 1] 1\n"
        "If that is right, pass --doctest-accept, or paste this:\n"
        "[rank 0] same\n"
        "[rank 0] 0\n"
        "[rank 1] same\n"
        "[rank 1] 1\n"
    ]


def test_traceback_has_the_real_lines_and_none_of_the_gate():
    (report,) = reports("""
        >>> def divide():
        ...     return 1 / rank()

        >>> _ = divide()
    """)
    assert report.startswith("page.rst:4: failed on rank 0 of 2")
    assert "line 2, in divide\n        return 1 / rank()\n" in report
    assert report.count("File ") == 2


def test_deadlock_says_what_each_rank_was_doing():
    first, _ = reports("""
        >>> if rank() == 0: world().share(Intent("left"), 0)
        >>> if rank() == 1: world().share(Intent("right"), 0)
    """)
    assert first.startswith("page.rst:1: failed on rank 0 of 2")
    assert "rank 0: left, at <doctest page.rst>:1" in first
    assert "rank 1: right, at <doctest page.rst>:2" in first


def test_generators_are_seeded_by_rank_and_the_callers_are_left_alone():
    (transcript,) = parse(">>> import torch\n>>> torch.rand(1).item()", "page.rst")
    before = torch.get_rng_state()
    drawn = [outcome.printed for outcome in run_simulated(transcript, 2, {}) if outcome.printed]
    assert torch.equal(torch.get_rng_state(), before)
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    assert drawn == [f"{torch.rand(1, generator=each).item()}\n" for each in generators]


def test_marker_starts_a_transcript():
    text = (
        ">>> 1\n\n>>> # ranks: 4\n>>> # backend: processes\n>>> 2\n\n>>> 3\n\n>>> #ranks:1\n>>> 4"
    )
    found = [
        (transcript.ranks, transcript.backend, [example.line for example in transcript.examples])
        for transcript in parse(text, "page.rst")
    ]
    assert found == [(None, None, [1]), (4, "processes", [5, 7]), (1, None, [10])]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (">>> # ranks: four", "from 1 to 1024, not 'four'"),
        (">>> # ranks: 0", "from 1 to 1024, not '0'"),
        (">>> # backend: mpi", "simulated or processes, not 'mpi'"),
        (">>> # ranks: 4", "first line of its block"),
        (">>>1", "needs a space after '>>>'"),
        (">>> (1,\n...2)", "needs a space after '...'"),
        ("  >>> 1\n1", "indented less than its prompt"),
        (">>> 1  # doctest: +ELIPSIS", "'+ELIPSIS' is not a doctest directive"),
        (">>> # xdoctest: +REQUIRES(modul:torch)", "not 'modul:torch'"),
        (">>> # a comment\n1", "without code"),
    ],
)
def test_malformed_example_is_refused_with_its_line(text, problem):
    before = ">>> 0\n0\n" if "block" in problem else "Prose.\n\n"
    with pytest.raises(MalformedExampleError, match=r"^page\.rst:3: ") as caught:
        parse(before + text, "page.rst")
    assert problem in str(caught.value)


def fence(info, body, marks="```"):
    return f"{marks}{info}\n{body}\n{marks}\n"


def directive(head, body, *options):
    lines = [*options, "", *body.split("\n")]
    return f".. {head}\n" + "".join(f"   {line}".rstrip() + "\n" for line in lines) + "\n"


def myst(head, body, *options):
    name, _, group = head.partition("::")
    return fence(f"{{{name}}}{group}", "\n".join([*options, body]))


def sphinx_pages(block):
    """Each page is right with 1 for OUT, and wrong with 2."""
    code, output = block("testcode::", "x = 1\nx\nprint(x)"), block("testoutput::", "OUT")
    check = block("doctest::", ">>> 1\nOUT")
    return {
        "pair": code + "Prose.\n\n" + output,
        "no output": block("testcode::", "if OUT == 2: print('x')"),
        "labels": block("testcode::", "if rank(): print(1)")
        + block("testoutput::", "[rank 1] OUT"),
        "empty line": block("testcode::", "print('a\\n\\n1')") + block("testoutput::", "a\n\nOUT"),
        "hidden": code + block("testoutput::", "OUT", ":hide:"),
        "exception": block("testcode::", "raise KeyError(1)")
        + block("testoutput::", f"{TRACEBACK}\n  ...\nKeyError: OUT"),
        "setup runs first": block("doctest::", ">>> y\nOUT") + block("testsetup::", "y = 1"),
        "setup raises": block("testsetup::", "assert OUT == 1") + block("doctest::", ">>> 1\n1"),
        "cleanup runs last": block("testcleanup::", "assert x == OUT")
        + block("testcode::", "x = 1"),
        "groups": block("testsetup:: *", "seen = []")
        + block("testcode:: a", "seen.append(1)")
        + block("doctest:: b", ">>> seen\n[]")
        + block("doctest:: a", ">>> seen\n[OUT]"),
        "output of another group": block("testcode:: a", "print(1)")
        + block("testcode:: b", "print(3)")
        + block("testoutput:: a", "OUT")
        + block("testoutput:: b", "3"),
        "options of output": block("testcode::", "print(0,'  ', 1)")
        + block("testoutput::", "0 OUT", ":options: -ELLIPSIS, +NORMALIZE_WHITESPACE"),
        "options of doctest": block(
            "doctest::", ">>> 0, 1\n(0,   OUT)", ":options: +NORMALIZE_WHITESPACE"
        ),
        "options end": block("doctest::", ">>> 1 / 0", ":options: +SKIP") + ">>> 1\nOUT",
        "skipif": block("doctest::", ">>> 1 / 0", ":skipif: 1 < 2")
        + block("testcode::", "1 / 0", ":skipif: True")
        + block("testsetup::", "1 / 0", ":skipif: True")
        + block("doctest::", ">>> 1\nOUT", ":skipif: 2 < 1"),
        "skipif on one rank": block("doctest::", ">>> 1 // rank()\nOUT", ":skipif: rank() == 0"),
        "skipif raises": block("doctest::", ">>> 1\n1", ":skipif: 1 / (OUT - 2) > 0"),
        "choice of outputs": code
        + block("testoutput::", "OUT", ":skipif: False")
        + block("testoutput::", "3", ":skipif: True"),
        "pyversion": block("doctest::", ">>> 1 / 0", ":pyversion: < 3") + check,
    }


EXAMPLE = ">>> 1\nOUT"
PAIR = directive("testcode::", "print(1)") + directive("testoutput::", "OUT")
MARKDOWN = {
    **sphinx_pages(myst),
    "nested": fence("{note}", fence("pycon", EXAMPLE), "````"),
    "nested thrice": fence("{a}", fence("{b}", fence("", EXAMPLE), "````").strip(), ":::"),
    "colons": fence("{doctest}", EXAMPLE, ":::"),
    "colons around prose": fence("note", f"Prose.\n{EXAMPLE}", ":::"),
    "shorter fence as output": fence("", ">>> print('```'); 1\n```\nOUT", "````"),
    "rst inside": fence(
        "{eval-rst}", directive("testcode::", "print(1)") + directive("testoutput::", "OUT")
    ),
    "yaml options": fence("{doctest}", "---\nskipif: '1 < 2'\n---\n>>> 1 / 0") + EXAMPLE,
    "list in a quotation": "> 1. ```\n>    >>> 1\n>    OUT\n>    ```\n",
    "quotation without a fence": "> >>> 1\n> OUT\n",
    "below a quotation": f"> Quoted.\n{EXAMPLE}",
    "output like markup": ">>> print('# a\\n- b\\n---'); 1\n# a\n- b\n---\nOUT",
    "comment": f"<!--\n{EXAMPLE}\n\n-->",
    "quoted directives": fence("rst", directive("testcode::", "1 / 0"))
    + fence("markdown", myst("testcode::", "1 / 0"), "````")
    + EXAMPLE,
    "unclosed": f"```\n{EXAMPLE}",
    "skip ends with the fence": fence("", ">>> # xdoctest: +SKIP\n>>> 1 / 0") + EXAMPLE,
}
RST = {
    **sphinx_pages(directive),
    "quoted directive": directive("code-block:: rst", directive("testcode::", "1 / 0")) + EXAMPLE,
    "directive in a directive": indent(directive("note::", PAIR), "  "),
    "directive in a list": "1. Like this::\n\n     code\n\n" + indent(PAIR, "   "),
    "directive at a bullet": "- " + indent(PAIR.replace("::", " ::"), "  ").lstrip(),
    "title like a fence": f"Title\n`````\n\n{PAIR}",
    "prompt at a bullet": "* - >>> 1\n    OUT",
    "comment": "..\n" + indent(directive("testcode::", "1 / 0"), "   ") + EXAMPLE,
    "flag in a string": '>>> len("# doctest: (a)") // 14\nOUT',
    "requirement lifted": ">>> # xdoctest: +SKIP\n>>> # xdoctest: -REQUIRES(module:no)\n"
    f">>> 1 / 0\n>>> # xdoctest: -SKIP\n{EXAMPLE}",
    "groups without blocks": ">>> x = 1\n\n" + directive("doctest:: a", ">>> x\nOUT"),
    "skip of a section": f'A::\n\n  >>> # xdoctest: +SKIP("no, (never)")\n  >>> 1 / 0\n\n'
    f"  >>> 1 / 0\n\nB:\n\n{EXAMPLE}",
    "skip lifted": f">>> # doctest: +SKIP\n>>> 1 / 0\n>>> # xdoctest: -SKIP\n{EXAMPLE}",
    "skip of a statement": f">>> 1 / 0  # xdoctest: +SKIP\n{EXAMPLE}",
    "requirement not met": f">>> 1 / 0  # xdoctest: +REQUIRES(module:no.such, env:PATH)\n{EXAMPLE}",
    "requirement met": f">>> # xdoctest: +REQUIRES(module:torch, env:PATH)\n{EXAMPLE}",
    "ignored output": ">>> # xdoctest: +IGNORE_WANT('random')\n>>> 1 / (OUT - 2)\n7",
    "prompt on every line": ">>> if rank():\n>>>     x = [\n>>> 1]\n"
    ">>> # or\n>>> else:\n>>>     x = [1]\n>>> x\n[OUT]",
}
PAGES = {f"{name}.md": page for name, page in MARKDOWN.items()}
PAGES |= {f"{name}.rst": page for name, page in RST.items()}


@pytest.mark.parametrize("path", PAGES)
def test_markup(path):
    assert reports(PAGES[path].replace("OUT", "1"), path=path) == []
    assert len(reports(PAGES[path].replace("OUT", "2"), path=path)) == 1
