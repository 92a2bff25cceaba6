"""The gate on real processes. They are slow to start, so each run checks several things."""

import os

import pytest

# pytester forgets the modules that a run imports, and torch cannot be imported twice.
import globaltensor._gate.plugin  # noqa: F401

PRELUDE = """\
>>> import os, pathlib, torch, torch.distributed as dist, globaltensor as flow
>>> from globaltensor._world.current import current_world
>>> from globaltensor._world.interface import Intent
>>> rank = flow.env.get_rank()
>>> pathlib.Path(f"{os.getpid()}.pid").touch()
"""
ALL_REDUCE = ">>> x = torch.tensor(rank + 1)\n>>> dist.all_reduce(x)\n>>> x\ntensor(3)\n"
DEADLOCK = ">>> if rank == 1: current_world().share(Intent('wait'), None)\n"
SKIP = ">>> import pytest\n>>> pytest.importorskip('no_such_module')\n>>> 1\n2\n"


def run(pytester, *arguments, **pages):
    """Run the pages in the order of their names. Their own examples start on line 6."""
    pytester.makefile(".rst", **{name: PRELUDE + text for name, text in pages.items()})
    return pytester.runpytest("--doctest-ranks=2", "--doctest-backend=processes", *arguments)


def count_ended_processes(pytester):
    pids = [int(path.stem) for path in pytester.path.glob("*.pid")]
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    return len(pids)


def test_one_pool_runs_every_test_that_passes_or_only_differs(pytester):
    pytester.makeconftest("""
        import math
        import pytest

        @pytest.fixture(autouse=True)
        def names(doctest_namespace):
            doctest_namespace.update(math=math, answer=42)
    """)
    pytester.makepyfile(module='def one():\n    """\n    >>> one()\n    1\n    """\n    return 1')
    result = run(
        pytester,
        "--import-mode=importlib",
        "-Werror::UserWarning",
        a_plain=ALL_REDUCE,
        b_ours=">>> current_world().share(Intent('share'), rank)\n(0, 1)",
        c_seeds=">>> torch.initial_seed()\n[rank 0] 0\n[rank 1] 1",
        d_expected_deadlock=f"{DEADLOCK}[rank 1] Traceback (most recent call last):\n"
        "[rank 1] globaltensor.OutOfStepError: ...rank 0: has finished its program...",
        e_modes=">>> _ = torch.set_grad_enabled(False)\n>>> torch.set_default_dtype(torch.double)",
        f_modes=">>> torch.is_grad_enabled(), torch.get_default_dtype()\n(True, torch.float32)",
        g_namespace=">>> math.isqrt(answer)\n6",
        h_streams=">>> _ = os.write(1, b'not for the gate')\n>>> os.read(0, 1)\nb''",
        i_warnings=">>> import warnings\n>>> warnings.warn('x')\n"
        "Traceback (most recent call last):\nUserWarning: x",
        j_simulation=">>> flow.simulate(flow.env.get_rank, 3)\n[0, 1, 2]",
        k_differs=f">>> rank\n0\n>>> import time; time.sleep(1.5 * rank)\n{ALL_REDUCE}",
        l_skips=SKIP,
        m_plain=ALL_REDUCE,
    )
    result.assert_outcomes(passed=12, failed=1, skipped=1)
    assert count_ended_processes(pytester) == 2


def test_pool_is_replaced_after_each_kind_of_failure(pytester):
    result = run(
        pytester,
        a_raises=">>> 1 / rank and dist.barrier()",
        b_dies=">>> if rank == 1: os._exit(7)",
        c_deadlock=DEADLOCK,
        d_destroys=">>> dist.destroy_process_group()",
        e_passes=ALL_REDUCE,
    )
    result.assert_outcomes(failed=3, passed=2)
    result.stdout.fnmatch_lines(
        [
            "a_raises.rst:6: failed on rank 0 of 2",
            "*ZeroDivisionError*",
            "b_dies.rst:6: failed on rank 1 of 2",
            "rank 1: the process ended (exit status 7).",
            "c_deadlock.rst:6: failed on rank 1 of 2",
            "*out of step*",
        ]
    )
    assert count_ended_processes(pytester) == 10


def test_hang_fails_at_the_timeout(pytester):
    result = run(pytester, "--doctest-timeout=2", page=">>> if rank == 1: dist.barrier()")
    result.stdout.fnmatch_lines(
        [
            "page.rst:6: failed on rank 1 of 2",
            "*for 2 seconds.",
            "  rank 0: has finished",
            "  rank 1: at line 6",
            "*--doctest-timeout*",
        ]
    )
    assert count_ended_processes(pytester) == 2


def test_markers_override_the_command_line(pytester):
    processes = f">>> # backend: processes\n>>> # ranks: 3\n{PRELUDE}>>> dist.get_world_size()\n3"
    pytester.makefile(".rst", processes=processes)
    pytester.runpytest("--doctest-ranks=2").assert_outcomes(passed=1)
    assert count_ended_processes(pytester) == 3

    here = f">>> # backend: simulated\n>>> import os\n>>> os.getpid()\n{os.getpid()}"
    pytester.makefile(".md", here=here)
    arguments = "--doctest-ranks=2", "--doctest-backend=processes", "here.md"
    pytester.runpytest(*arguments).assert_outcomes(passed=1)


def test_what_processes_cannot_do_is_refused(pytester):
    pytester.makeconftest("""
        import pytest

        @pytest.fixture(autouse=True)
        def names(doctest_namespace):
            doctest_namespace["local"] = lambda: None
    """)
    result = run(pytester, page="\n>>> # ranks: 33\n>>> pass")
    result.stdout.fnmatch_lines(
        ["page.rst:1: doctest_namespace cannot be sent*", "page.rst:8: *at most 32 processes*"]
    )
    assert count_ended_processes(pytester) == 0


def test_an_example_on_simulated_ranks_may_skip_itself(pytester):
    run(pytester, "--doctest-backend=simulated", page=SKIP).assert_outcomes(skipped=1)


@pytest.mark.parametrize("backend", ["simulated", "processes"])
def test_debugger_stops_in_the_example(pytester, monkeypatch, backend):
    split = ">>> x = flow.arange(4, placement=flow.placement.all('cpu'), sbp=flow.sbp.split(0))\n"
    pytester.makefile(
        ".rst",
        a_break=f"{PRELUDE}{split}>>> if rank: breakpoint()\n>>> x.tolist()\n[0, 1, 2, 3]",
        b_differs=f"{PRELUDE}>>> y = 40 + rank\n>>> y\n40\n>>> y = 0",
        c_raises=f"{PRELUDE}>>> def f(own): return 1 / own\n>>> _ = f(rank)",
        d_never=f"{PRELUDE}>>> 1",
    )
    typed = ["p x", "p flow.show(x)", "c", "p 'y is', y", "list", "c", "p 'own is', own", "q"]
    monkeypatch.setattr("builtins.input", lambda prompt: print(prompt) or typed.pop(0))
    result = run(pytester, "--pdb", f"--doctest-backend={backend}", empty="")
    result.stdout.fnmatch_lines(
        [
            "*<doctest a_break.rst>(7)<module>()*",
            "(Pdb rank 1)*",
            "tensor(size=(4,), piece_of_rank_1=?2, 3?,*",
            "*rank 0*rank 1*",
            "b_differs.rst:7: failed on rank 1 of 2",
            "('y is', 41)",
            "*7 *->\ty",
            "*<doctest c_raises.rst>(6)f()",
            "(Pdb rank 0)*",
            "('own is', 0)",
            "*Quitting debugger*",
        ]
    )
    result.assert_outcomes(passed=1, failed=1)


def test_coverage_counts_the_lines_of_processes(pytester):
    pytester.makepyfile(
        measured='''
        def parity(rank):
            """
            >>> import os; parity(int(os.environ["RANK"]))
            [rank 0] 'even'
            [rank 1] 'odd'
            """
            if rank % 2:
                return "odd"
            return "even"

        def unused():
            return 0
        '''
    )
    pytester.makeini("[pytest]\ndoctest_ranks = 2\ndoctest_backend = processes")
    result = pytester.runpytest("--cov=measured", "--cov-branch", "--cov-report=term-missing")
    result.stdout.re_match_lines([r"measured\.py +6 +1 +2 +0 +88% +12$"])
