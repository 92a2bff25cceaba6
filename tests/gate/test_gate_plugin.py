"""The gate as pytest's user sees it."""

import sys

import pytest

# pytester forgets the modules that a run imports, and torch cannot be imported twice.
import globaltensor._gate.plugin  # noqa: F401

RANK = ">>> import globaltensor as flow\n>>> flow.env.get_rank()\n[rank 0] 0\n[rank 1] 1\n"


def gate(pytester, *arguments):
    return pytester.runpytest("--doctest-ranks=2", *arguments)


def failures(result):
    """Return the place of each failure."""
    # Under CI=true or -vv, pytest repeats every report in its summary.
    reports = result.stdout.str().partition("short test summary info")[0].splitlines()
    return [line.partition(": failed on")[0] for line in reports if ": failed on " in line]


def test_without_the_flag_nothing_is_collected_or_imported(pytester):
    pytester.makefile(".md", page=">>> 1\n2")
    pytester.makepyfile("""
        import sys

        def test_imports():
            assert "pytest_globaltensor" in sys.modules
            assert not {"torch", "globaltensor"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "arguments",
    [[], ["--doctest-modules"], ["--doctest-glob=*.rst", "--doctest-glob=*.txt"]],
    ids=["alone", "modules", "glob"],
)
def test_each_text_is_collected_once(pytester, arguments):
    pytester.makefile(".rst", page=RANK, prose="No examples.")
    pytester.makefile(".MD", README=RANK)
    pytester.makefile(".md", page=f"```pycon\n{RANK}```\nProse.")
    pytester.makefile(".txt", test_page=RANK)
    pytester.makepyfile(module=f'"""\n{RANK}"""', test_plain="def test_plain(): pass")
    gate(pytester, *arguments).assert_outcomes(passed=6)
    gate(pytester, *arguments, "page.rst", "page.md", "module.py").assert_outcomes(passed=3)


def test_only_modules_with_examples_are_imported(pytester):
    pytester.makepyfile(
        conf="raise SystemExit",
        script="print('>>> starting'); raise SystemExit",
        __main__='""">>> 1\n1\n"""\nraise SystemExit',
    )
    gate(pytester, "--doctest-modules").assert_outcomes(passed=1)


def test_failures_in_docstrings_have_their_real_lines(pytester):
    source = r'''
        """A module.

        >>> "wrong"
        """
        import functools

        def renamed():
            """\
            An escape\nadds a line, and another \
            removes one.

            >>> renamed.__module__
            'elsewhere'
            >>> "wrong"
            """
        renamed.__module__ = "elsewhere"

        class Box:
            @functools.cached_property
            def size(self):
                """
                >>> "wrong"
                """

        Box.__doc__ = """
            >>> "wrong"
        """
    '''
    path = pytester.makepyfile(module=source)
    result = gate(pytester)
    result.assert_outcomes(failed=4)
    assert failures(result) == wrong_lines(path)
    result.stdout.fnmatch_lines(["FAILED module.py::Box.size *"])


def test_attached_docstrings_are_found_where_they_are_written(pytester):
    pytester.makepyfile(core="def a(): pass\ndef b(): pass\ndef c(): pass\ndef d(): pass")
    source = '''
        import core
        from globaltensor import add_docstr

        TEXT = """Shared by two functions.

        >>> "wrong"
        """
        for function in (core.a, core.b):
            add_docstr(function, TEXT)

        add_docstr(
            core.c,
            """Written in the call.

            >>> 1
            1
            >>> "wrong"
            """,
        )
        add_docstr(core.d, f"""Computed from {core.__name__}.

            >>> "wrong"
            """)
    '''
    path = pytester.makepyfile(spec=source)
    result = gate(pytester, "--doctest-modules")
    result.assert_outcomes(failed=3)
    assert failures(result) == wrong_lines(path)
    gate(pytester, "spec.py::c").assert_outcomes(failed=1)


def wrong_lines(path):
    lines = enumerate(path.read_text().splitlines(), start=1)
    return [f"{path.name}:{number}" for number, line in lines if '>>> "wrong"' in line]


@pytest.mark.parametrize("suffix", [".py", ".rst", ".md"])
@pytest.mark.parametrize(
    ("newline", "encoding", "margin"),
    [("\r\n", "utf-8", "  "), ("\n", "utf-8-sig", ""), ("\r\n", "utf-8-sig", "\t")],
)
def test_the_way_a_file_is_saved_changes_nothing(pytester, suffix, newline, encoding, margin):
    lines = [
        '"""',
        "Größe \u2028 \x0c",
        *RANK.splitlines(),
        ">>> print('张量')",
        "张量",
        ">>> 1",
        "2",
    ]
    text = newline.join([lines[0], *(margin + line for line in lines[1:]), "", '"""'])
    (pytester.path / f"saved{suffix}").write_bytes(text.encode(encoding))
    assert failures(gate(pytester, "--doctest-continue-on-failure")) == [f"saved{suffix}:9"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_does_not_hide_the_first_prompt(pytester, encoding):
    (pytester.path / "page.md").write_text(">>> 1\n2\n", encoding)
    assert failures(gate(pytester)) == ["page.md:1"]


def test_other_encodings_need_the_setting(pytester):
    (pytester.path / "page.md").write_text(">>> print('é')\né\n", "latin-1")
    gate(pytester).stdout.fnmatch_lines(["*page.md:1: This line is not utf-8*doctest_encoding*"])
    gate(pytester, "-o", "doctest_encoding=latin-1").assert_outcomes(passed=1)


def test_run_goes_on_after_a_deadlock_and_a_malformed_example(pytester):
    deadlock = """
        >>> from globaltensor._world.current import current_world
        >>> from globaltensor._world.interface import Intent
        >>> if current_world().rank == 1:
        ...     current_world().share(Intent("wait"), None)
    """
    pytester.makefile(".rst", a=deadlock, b="Prose.\n\n>>> # ranks: many", c=RANK)
    result = gate(pytester)
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        ["a.rst:3: failed on rank 1 of 2", "*out of step*", "b.rst:3: The number of ranks must*"]
    )


def test_marker_sets_the_ranks_and_starts_afresh(pytester):
    size = ">>> import globaltensor as flow\n>>> flow.env.get_world_size()\n"
    page = f"{size}3\n>>> old = 1\n\n>>> # ranks: 4\n{size}4\n>>> 'old' in dir()\nFalse"
    pytester.makefile(".rst", page=page)
    pytester.runpytest("--doctest-ranks=3").assert_outcomes(passed=2)


def test_only_the_first_failure_is_shown_unless_asked(pytester):
    pytester.makefile(".rst", page=">>> 1\n>>> 2")
    assert failures(gate(pytester)) == ["page.rst:1"]
    assert failures(gate(pytester, "--doctest-continue-on-failure")) == ["page.rst:1", "page.rst:2"]


def test_option_flags_and_skip(pytester):
    pytester.makefile(
        ".rst",
        ellipsis=">>> 'abc'\n'a...'",
        number=">>> 2 / 3\n0.667\n>>> 1 / 0  # doctest: +SKIP",
        skipped=">>> 1 / 0  # doctest: +SKIP",
    )
    assert failures(gate(pytester)) == ["number.rst:1"]
    result = gate(pytester, "-o", "doctest_optionflags=NUMBER")
    assert failures(result) == ["ellipsis.rst:1"]
    result.assert_outcomes(failed=1, passed=1, skipped=1)


def test_autouse_fixtures_fill_the_namespace(pytester):
    pytester.makeconftest("""
        import pytest

        @pytest.fixture(autouse=True)
        def names(doctest_namespace):
            doctest_namespace["answer"] = 42
    """)
    pytester.makefile(".md", page=">>> answer\n42")
    gate(pytester).assert_outcomes(passed=1)


def test_examples_do_not_change_their_module(pytester):
    pytester.makepyfile(
        module='n = 1\ndef a():\n    ">>> n = 2"\ndef b():\n    """\n    >>> n\n    1\n    """'
    )
    gate(pytester).assert_outcomes(passed=2)


def test_module_that_cannot_be_imported(pytester):
    pytester.makepyfile(module='">>> pass"\nimport no_such_module')
    gate(pytester).assert_outcomes(errors=1)
    gate(pytester, "--doctest-ignore-import-errors").assert_outcomes(skipped=1)
    assert "module" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--doctest-ranks=0", "*from 1 to 1024, not '0'*"),
        ("--doctest-ranks=1025", "*from 1 to 1024, not '1025'*"),
        ("--doctest-ranks docs", "*from 1 to 1024, not 'docs'*"),
        ("--doctest-ranks=2 --doctest-backend=mpi", "*invalid choice*simulated*processes*"),
        ("--doctest-accept", "*needs --doctest-ranks*"),
        ("-o doctest_ranks=two", "*int*'two'*"),
        ("-o doctest_ranks=0", "*doctest_ranks: *from 1 to 1024*"),
        ("-o doctest_ranks=2 -o doctest_backend=mpi", "*doctest_backend: *not 'mpi'*"),
        ("-o doctest_ranks=2 -o doctest_rank_setup=1+", "*doctest_rank_setup:1: invalid syntax*"),
        ("-o doctest_ranks=2 -o doctest_rank_paths=absent", "*there is no *absent*"),
        ("--doctest-backend=processes", "*needs --doctest-ranks*"),
        ("--doctest-ranks=2 --doctest-timeout=nan", "*--doctest-timeout must be above 0*"),
        ("--doctest-ranks=2 -o doctest_optionflags=DOTS", "*no flag 'DOTS'*"),
        ("--doctest-ranks=2 -p no:doctest", "*needs pytest's own doctest plugin*"),
    ],
)
def test_bad_options_are_usage_errors(pytester, arguments, message):
    result = pytester.runpytest(*arguments.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_example_indented_with_no_break_spaces_is_run(pytester):
    pytester.makefile(".md", page="Text\n\n\xa0\xa0>>> 1\n\xa0\xa02")
    result = pytester.runpytest("--doctest-ranks=2")
    result.stdout.fnmatch_lines(["page.md:3: failed on ranks 0, 1 of 2", "*- 2", "*+ 1"])


@pytest.mark.parametrize(
    "page", ["> ```pycon\n> >>> 1\n> {}\n> ```\n", "- ```pycon\n  >>> 1\n  {}\n  ```\n"]
)
def test_examples_in_markdown_quotes_and_lists_run(pytester, page):
    pytester.makefile(".md", right=page.format(1), wrong=page.format(2))
    pytester.runpytest("--doctest-ranks=2").assert_outcomes(passed=1, failed=1)


def test_configuration_file_turns_the_gate_on_for_some_paths(pytester):
    pytester.makepyprojecttoml('''
        [tool.pytest]
        addopts = ["--doctest-modules"]
        doctest_ranks = 3
        doctest_rank_paths = ["on_ranks.py", "docs"]
        doctest_rank_setup = """
            import os
            if True:
                size = int(os.environ["WORLD_SIZE"])
        """
    ''')
    once = '"""\n>>> runs.append(1); runs, "size" in dir()\n([1], False)\n"""\nruns = []'
    pytester.makepyfile(on_ranks='"""\n>>> size\n3\n"""', ordinary=once)
    pytester.makefile(".md", **{"docs/page": ">>> size\n3", "elsewhere": ">>> 1\n2"})
    pytester.runpytest().assert_outcomes(passed=3)
    pytester.runpytest("--doctest-ranks=2").assert_outcomes(passed=1, failed=2)


def test_failing_setup_is_named_and_ends_the_test(pytester):
    pytester.makefile(".rst", page=">>> 1\n2")
    result = gate(pytester, "-o", "doctest_rank_setup=1 / 0", "--doctest-continue-on-failure")
    assert failures(result) == ["doctest_rank_setup:1"]


def test_each_rank_has_its_own_copy_of_the_namespace(pytester):
    pytester.makeconftest("""
        import math, threading, pytest

        @pytest.fixture(autouse=True)
        def names(doctest_namespace, monkeypatch):
            doctest_namespace["patch"], seen = monkeypatch, []
            doctest_namespace.update(seen=seen, both=[seen, math], lock=threading.Lock())
    """)
    pytester.makefile(".rst", page=">>> seen.append(1)\n>>> both[0], lock.locked()\n([1], False)")
    pytester.makefile(".md", a=">>> patch.setattr(both[1], 'e', 3)", b=">>> both[1].e < 3\nTrue")
    gate(pytester).assert_outcomes(passed=3)


def test_blocks_in_docstrings_have_their_real_lines(pytester):
    source = 'def f():\n    """\\\n    Text.\n\n    .. testcode::\n\n        print(1)\n    """'
    pytester.makepyfile(blocks=source, fenced='"""\n```python\n>>> 1\n1\n```\n"""')
    pytester.makefile(".rst", left_out=".. doctest::\n   :skipif: True\n\n   >>> 1")
    result = gate(pytester)
    result.assert_outcomes(failed=1, passed=1, skipped=1)
    assert failures(result) == ["blocks.py:7"]


def test_without_a_markdown_parser_the_error_names_a_package_on_pypi(pytester, monkeypatch):
    monkeypatch.setitem(sys.modules, "globaltensor._gate.markdown", None)
    pytester.makefile(".md", page=">>> 1\n1")
    gate(pytester).stdout.fnmatch_lines(["*pip install markdown-it-py*"])
