"""What Windows lacks must stop only the features that need it. This is no run on Windows."""

import sys

import pytest

from globaltensor.__main__ import main
from globaltensor._live.pool import Pool

WITHOUT_POSIX = """
import os, signal, sys
import pytest, torch

del os.fork, os.register_at_fork, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGKILL
sys.modules["readline"] = None

from globaltensor.__main__ import main

sys.exit(main(["run", "script.py"]) or pytest.main(["--doctest-ranks=2", "page.rst"]))
"""
TOTAL = 'flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).sum().item()'


def test_scripts_and_the_gate_run_on_simulated_ranks(pytester):
    pytester.makepyfile(script=f"import globaltensor as flow\nprint({TOTAL})")
    pytester.makefile(".rst", page=f">>> import globaltensor as flow\n>>> {TOTAL}\n6")
    result = pytester.runpython_c(WITHOUT_POSIX)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["[[]rank 1] 6", "*1 passed*"])


@pytest.mark.parametrize("command", [["repl"], ["run", "--backend", "processes", __file__]])
def test_the_prompt_and_processes_are_refused(command, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(SystemExit, match="2"):
            main(command)
        with pytest.raises(ValueError, match="Windows"):
            Pool(2)
    assert "does not work on Windows" in capsys.readouterr().err
