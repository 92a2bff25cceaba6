"""Each clause of the specification has an example that checks something, and citations resolve."""

import doctest
import re
from collections import Counter
from pathlib import Path
from textwrap import dedent

import pytest

import globaltensor
from globaltensor._docstrings import attachments

ROOT = Path(__file__).parents[2]
CLAUSES = (ROOT / "docs" / "specification.rst").read_text(encoding="utf-8")
EXAMPLES = (ROOT / "docs" / "specification_examples.rst").read_text(encoding="utf-8")
DOCSTR = Path(globaltensor.__file__).parent / "docstr"
# These files describe what the specification covers. The others describe tools.
CORE = {"attributes.py", "factories.py", "global_view.py", "modules.py", "tensor.py"}
CITATION = re.compile(r":clause:`(?:[^`<]*<)?([^`>]*)>?`")


def blocks(directive, page):
    """Return the number and the indented body of each such directive."""
    return re.findall(rf"^\.\. {directive}:: (\S+).*\n((?:(?: .*)?\n)*)", page, re.MULTILINE)


def checks_output(body):
    examples = doctest.DocTestParser().get_examples(body)
    return any(example.want.strip(". \n") for example in examples)


def faults(clauses, examples, citing=""):
    stated, shown = blocks("clause", clauses), blocks("clause-example", examples)
    numbers, illustrated = (Counter(number for number, _ in each) for each in (stated, shown))
    cited = CITATION.findall(clauses + examples + citing)
    kinds = {
        "is the number of two clauses": [each for each in numbers if numbers[each] > 1],
        "has two examples": [each for each in illustrated if illustrated[each] > 1],
        "has no example": numbers.keys() - illustrated.keys(),
        "is an example of no clause": illustrated.keys() - numbers.keys(),
        "checks no output": [each for each, body in shown if not checks_output(body)],
        "says neither must nor may": [
            each for each, body in stated if not re.search(r"\*(must|must\snot|may)\*", body)
        ],
        "is cited but does not exist": set(cited) - numbers.keys(),
    }
    return [f"{number} {kind}" for kind, found in kinds.items() for number in sorted(found)]


def notes(text):
    return re.findall(r"^    Note:\n((?:(?:        .*)?\n)*)", text, re.MULTILINE)


def notes_without_citation(text):
    return [note.strip() for note in notes(text) if not CITATION.search(note)]


def test_clauses_examples_and_citations_fit_each_other():
    files = [*ROOT.glob("docs/**/*.rst"), *DOCSTR.glob("*.py")]
    citing = "".join(path.read_text(encoding="utf-8") for path in files)
    assert len(blocks("clause", CLAUSES)) == CLAUSES.count(" clause::") > 0
    assert faults(CLAUSES, EXAMPLES, citing) == []


CLAUSE = ".. clause:: 1.1 Sums\n\n   One and one *must* be two.\n\n"
EXAMPLE = ".. clause-example:: 1.1\n\n   >>> 1 + 1\n   2\n\n"
SILENT = ".. clause-example:: 1.1\n\n   >>> two = 1 + 1\n\n"


@pytest.mark.parametrize(
    ("texts", "fault"),
    [
        ((CLAUSE, ""), "1.1 has no example"),
        (("", EXAMPLE), "1.1 is an example of no clause"),
        ((CLAUSE * 2, EXAMPLE), "1.1 is the number of two clauses"),
        ((CLAUSE, EXAMPLE * 2), "1.1 has two examples"),
        ((CLAUSE, SILENT), "1.1 checks no output"),
        ((CLAUSE, SILENT + "Outside it:\n\n>>> two\n2\n"), "1.1 checks no output"),
        ((CLAUSE, EXAMPLE.replace("   2", "   ...")), "1.1 checks no output"),
        ((CLAUSE.replace("*must* be", "are"), EXAMPLE), "1.1 says neither must nor may"),
        ((CLAUSE, EXAMPLE, ":clause:`1.1`, :clause:`1.10`"), "1.10 is cited but does not exist"),
        ((CLAUSE, EXAMPLE, ":clause:`this one <2.1>`"), "2.1 is cited but does not exist"),
    ],
)
def test_each_fault_is_found(texts, fault):
    assert faults(*texts) == [fault]


def test_every_example_needs_only_the_preamble(pytester):
    start, stop = EXAMPLES.index(">>> # ranks:"), EXAMPLES.index(".. clause-example::")
    shown = blocks("clause-example", EXAMPLES)
    # The marker that begins the preamble gives each example new variables and new ranks.
    pytester.makefile(".rst", alone="".join(EXAMPLES[start:stop] + dedent(x) for _, x in shown))
    result = pytester.runpytest_subprocess("--doctest-ranks=2", "alone.rst")
    result.assert_outcomes(passed=len(shown))


def test_every_note_of_a_core_name_cites_a_clause():
    texts = [each.text for each in attachments.values() if Path(each.path).name in CORE]
    assert {Path(each.path).name for each in attachments.values()} > CORE
    assert sum(len(notes(text)) for text in texts) == sum(text.count("Note:") for text in texts) > 0
    assert [note for text in texts for note in notes_without_citation(text)] == []


def test_a_note_without_a_citation_is_found():
    text = """Summary.

    Note:
        Cited (:clause:`1.1`).

    Note:
        Not cited.

    Example:
        See :clause:`1.1`.
    """
    assert notes_without_citation(text) == ["Not cited."]
