"""Parsing, running and judging, without pytest's collection."""

import doctest
from textwrap import dedent

import pytest
import torch

import globaltensor as flow
from globaltensor._gate.judging import Judge
from globaltensor._gate.parsing import MalformedExampleError, parse
from globaltensor._gate.running import run_on_this_rank, run_simulated
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent


def share(note):
    return current_world().share(Intent("share"), note)


def reports(text, ranks=2, flags=doctest.ELLIPSIS):
    (transcript,) = parse(dedent(text).removeprefix("\n"), "page.rst")
    variables = globals() | {"rank": flow.env.get_rank, "world": current_world}
    return Judge(transcript, ranks, flags).reports(run_simulated(transcript, ranks, variables))


TRACEBACK = "Traceback (most recent call last):"
TRUE = {
    "shared output": ">>> share(rank())\n(0, 1)",
    "labelled output": ">>> rank()\n[rank 0] 0\n[rank 1] 1",
    "labels in any order": ">>> print(rank(), 5, sep='\\n')\n"
    "[rank 1] 1\n[rank 0] 0\n[rank 0] 5\n[rank 1] 5",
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

        >>> print("same", rank() // 2, sep="\\n")
        same
        0
    """
    assert reports(text, ranks=4) == [
        "page.rst:3: failed on ranks 2, 3 of 4\n"
        '  | >>> print("same", rank() // 2, sep="\\n")\n'
        "ranks 2, 3: output differs (- expected, + actual)\n"
        "      same\n"
        "    - 0\n"
        "    + 1\n"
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


def test_caller_can_go_on_from_the_variables_of_a_transcript():
    (transcript,) = parse(">>> import globaltensor as flow\n>>> n = flow.env.get_rank() + 5", "p")

    def run_and_read():
        namespace = {}
        errors = [outcome.exception for outcome in run_on_this_rank(transcript, namespace)]
        return errors, namespace["n"]

    assert flow.simulate(run_and_read) == [(["", ""], 5), (["", ""], 6)]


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
        (">>> # a comment\n1", "without code"),
    ],
)
def test_malformed_example_is_refused_with_its_line(text, problem):
    before = ">>> 0\n0\n" if "block" in problem else "Prose.\n\n"
    with pytest.raises(MalformedExampleError, match=r"^page\.rst:3: ") as caught:
        parse(before + text, "page.rst")
    assert problem in str(caught.value)
