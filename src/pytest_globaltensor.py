"""The options of the doctest gate.

pytest loads this module on every run, so the gate itself, and torch with it, is imported only
when a number of ranks is set.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("globaltensor", "doctests on several ranks")
    group.addoption(
        "--doctest-ranks",
        metavar="N",
        help="run the examples in .py, .rst and .md files on N ranks, and check each rank's output",
    )
    group.addoption(
        "--doctest-backend",
        choices=["simulated", "processes"],
        help="what the ranks of --doctest-ranks are (default: simulated)",
    )
    group.addoption(
        "--doctest-timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="on processes, fail when no rank finishes an example for this long (default: 30)",
    )
    group.addoption(
        "--doctest-accept",
        action="store_true",
        help="write what the ranks print below each example whose output differs",
    )
    parser.addini("doctest_ranks", "as --doctest-ranks, for every run", type="int", default=None)
    parser.addini("doctest_backend", "as --doctest-backend", default="simulated")
    parser.addini("doctest_rank_setup", "code that each rank runs before the examples of a test")
    parser.addini(
        "doctest_rank_paths",
        "the files and folders whose examples run on ranks (default: all)",
        type="paths",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("doctest_ranks") is not None or config.getini("doctest_ranks") is not None:
        from globaltensor._gate.plugin import Gate

        config.pluginmanager.register(Gate(config), "globaltensor-gate")
        return
    for option in "--doctest-backend", "--doctest-accept":
        if config.getoption(option):
            raise pytest.UsageError(f"{option} needs --doctest-ranks=N as well.")
