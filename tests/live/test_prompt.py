"""globaltensor repl, fed from a file and at a terminal."""

import doctest
import os
import re
import sys
from pathlib import Path
from textwrap import dedent

import pexpect
import pytest
from backends import HUNG_AFTER_S

from globaltensor.__main__ import main
from globaltensor._gate.finding import read_page
from globaltensor._gate.grouping import parse

LESSONS = sorted((Path(__file__).parents[2] / "docs" / "tutorials").glob("*.rst"))
PRELUDE = """\
import os, time, torch, torch.distributed as dist, globaltensor as flow
rank = flow.env.get_rank()
x = flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
"""
BUSY_LOOP = """\
for n in range(10**9):
    _ = x.tolist()
    if n == rank == 0: print("looping", file=__import__("sys").stderr)
    for _ in range(50): x += 1

"""


@pytest.fixture
def piped(tmp_path, monkeypatch, capsys):
    """Return what the prompt prints for this input, on both of its streams."""

    def run(text, *options):
        (tmp_path / "input").write_text(text, "utf-8")
        with (tmp_path / "input").open(encoding="utf-8") as stdin, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "path", list(sys.path))
            assert main(["repl", *options]) == 0
        return "".join(capsys.readouterr())

    return run


def is_like(expected, actual):
    return doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_lesson_gives_what_its_page_shows(piped, lesson):
    for transcript in parse(read_page(lesson), lesson.name):
        # The copy button gives the code like this: with no prompts, and no empty lines.
        typed = "".join(f"{each.source}print('@@')\n" for each in transcript.examples)
        printed = piped(f"# ranks: {transcript.ranks or 2}\n{typed}")
        frames = r"(?m)^(\[rank \d\] |)  File .*\n(\1    .*\n)*"
        *outputs, rest = re.sub(frames, "", printed).split("@@\n")
        assert rest == ""
        for example, output in zip(transcript.examples, outputs, strict=True):
            assert is_like(example.expected, output), (example.line, output)


SESSIONS = {
    "shared and own output": ("x.tolist()\nrank", "[0, 1, 2, 3]\n[rank 0] 0\n[rank 1] 1\n"),
    "silent rank": ("if rank: print('a', end='')", "[rank 1] a\n"),
    "modes stay": ("_ = torch.set_grad_enabled(False)\ntorch.is_grad_enabled()", "False\n"),
    "default group": ("t = torch.tensor(rank + 1)\ndist.all_reduce(t)\nt", "tensor(3)\n"),
    "seeds": ("torch.initial_seed()", "[rank 0] 0\n[rank 1] 1\n"),
    "pickle": (
        "class A: pass\nimport pickle\ntype(pickle.loads(pickle.dumps(A()))) is A",
        "True\n",
    ),
    "block with gaps": ("def f():\n    a = 1\n\n# why\n    return a\nf()", "1\n"),
    "clauses": ("if not x.ndim:\n    0\n\nelse:\n    1\n2", "1\n2\n"),
    "brackets and strings": (
        "[\n1,\n\n2]\n'''\n\n# ranks: 3\n'''",
        "[1, 2]\n'\\n\\n# ranks: 3\\n'\n",
    ),
    "pasted example": (
        "  >>> for n in 1, 2:\n  ...     n\n  1\n  ...\n  >>> y = 3\nprint(y)\n>>> 4\n4\n\n5",
        "1\n2\n3\n4\n5\n",
    ),
    "code below pasted output": (">>> 1\n1\ny = 2\ny", "1\n2\n"),
    "prompt in a string": ('"""\n  >>> 1\n"""', "'\\n  >>> 1\\n'\n"),
    "bytes": ("import sys\n_ = sys.stdout.buffer.write('é'.encode(sys.stdout.encoding))", "é\n"),
    "syntax error": ("1 +\n2", '  File "<stdin-...>", line 1\n...SyntaxError: invalid syntax\n2\n'),
    "user's frames only": (
        "def f():\n    return x + torch.ones(4)\nf()",
        """\
        Traceback (most recent call last):
          File "<stdin-...>", line 1, in <module>
            f()
          File "<stdin-...>", line 2, in f
            return x + torch.ones(4)
                   ~~^~~~~~~~~~~~~~~
        RuntimeError: add got a global tensor and a local one...
        """,
    ),
    "out of step": (
        "if rank: x.tolist()\nx.tolist()",
        "[rank 1] Traceback...[rank 1]   rank 0: has finished its program\n...\n[0, 1, 2, 3]\n",
    ),
    "exception before an exchange": (
        "1 / rank, x.tolist()\nx.tolist()",
        "...[rank 0] ZeroDivisionError...[rank 1] globaltensor.OutOfStepError...\n[0, 1, 2, 3]\n",
    ),
    "exit of one rank": ("if rank: exit(3)\n1", "[rank 1] Traceback...SystemExit: 3\n1\n"),
    "input": (
        "if rank: a = input('a? ')\nyes\nif rank: a",
        "[rank 1] a? \n[rank 1] 'yes'\n",
    ),
    "debugger": (
        "if rank: breakpoint(); _ = x + 1\np x\np x.tolist()\nc\nx.tolist()",
        "...(Pdb rank 1) \ntensor(size=(4,), piece_of_rank_1=[2, 3],...stopped in a debugger..."
        "\n[0, 1, 2, 3]\n",
    ),
}


@pytest.mark.parametrize("backend", ["simulated", "processes"])
def test_statements(piped, backend):
    typed = "".join(f"{source}\nprint('@@')\n" for source, _ in SESSIONS.values())
    *outputs, rest = piped(PRELUDE + typed, "--backend", backend).split("@@\n")
    for (name, (_, expected)), output in zip(SESSIONS.items(), outputs, strict=True):
        assert is_like(dedent(expected), output), (name, output)
    assert rest == ""


def test_marker_starts_afresh_and_neighbours_share_a_label(piped):
    typed = f"old = 1\n# ranks: 5\n{PRELUDE}'old' in dir()\nrank < 3\n# ranks: 0\nx.numel()"
    assert piped(typed).splitlines() == [
        *("False", "[ranks 0-2] True", "[rank 3] False", "[rank 4] False", "4"),
        "The number of ranks must be from 1 to 1024, not '0'.",
    ]


def test_logging_handler_of_one_rank_labels_the_others_rightly(piped):
    typed = f"""{PRELUDE}import logging, sys
log = logging.getLogger("prompt")
if not log.handlers: log.addHandler(logging.StreamHandler(sys.stdout))
log.error(rank)
log.handlers.clear()
"""
    assert piped(typed) == "[rank 0] 0\n[rank 1] 1\n"


def test_lost_ranks_start_afresh(piped):
    printed = piped(f"{PRELUDE}if rank: os._exit(7)\n'x' in dir()")
    assert is_like("False\n...exit status 7...afresh, without their variables.\n", printed)


def test_exit_of_all_ranks_ends_the_prompt(piped):
    with pytest.raises(SystemExit, match="3"):
        piped("raise SystemExit(3)\n1")


def test_too_many_processes_are_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["repl", "-n", "33", "--backend", "processes"])
    assert "at most 32 processes" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["simulated", "processes"])
def test_at_a_terminal(tmp_path, backend):
    history = tmp_path / ".globaltensor_history"
    history.write_text("print('from', 'history')\n")
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "globaltensor", "repl", "--backend", backend],
        env=os.environ | {"HOME": str(tmp_path), "TERM": "dumb"},
        cwd=tmp_path,
        encoding="utf-8",
        timeout=HUNG_AFTER_S,
    )

    def press(keys, *answers):
        terminal.send(keys)
        for answer in answers:
            terminal.expect_exact(answer.replace("\n", "\r\n"))

    with terminal:
        press("", "on 2 ranks", ">>> ")
        press("\x10\n", "from history\n>>> ")
        press(f"{PRELUDE}log = open(f'{{rank}}.log', 'w'); log.write('kept')\n", "\n4\n>>> ")
        press("x.to_loc\t)\n", "[rank 1] tensor([2, 3])\n>>> ")
        press(">>> 6 * 7\n1 / 0\n", "\n42\n>>> ", ">>> ")
        assert "ZeroDivisionError" not in terminal.before
        press("7 * 8\n", "\n56\n>>> ")
        press("for n in 1, 2:\n", "... ")
        press("\x03", "KeyboardInterrupt\n>>> ")
        # One rank is busy and one waits for it. What they have printed comes while they do.
        press("print('be' + 'gun'); x.tolist(); rank or time.sleep(999); x.tolist()\n", "\nbegun\n")
        press("\x03", "KeyboardInterrupt\n>>> ")
        press("x.sum().item()\n", "\n6\n>>> ")
        press("x.tolist() and input('which' + '? ')\n", "which? ")
        press("\x03", "KeyboardInterrupt\n>>> ")
        press("rank or breakpoint()\n", "(Pdb rank 0) ")
        press("\x03", "(Pdb rank 0) ")
        press("c\n", "\n>>> ")
        for _ in range(5):  # ranks that stopped anywhere would have written x unequally often
            press(BUSY_LOOP, "] looping")
            press("\x03", "KeyboardInterrupt\n>>> ")
            press("len(x.tolist())\n", "\n4\n>>> ")
        press("\x04")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
    assert "x.sum().item()" in history.read_text()
    assert [path.read_text() for path in tmp_path.glob("*.log")] == ["kept", "kept"]
