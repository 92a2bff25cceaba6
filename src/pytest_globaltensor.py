"""The options of the doctest gate.

pytest loads this module on every run, so the gate itself, and torch with it, is imported only
when ``--doctest-ranks`` is given.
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


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("doctest_ranks") is not None:
        from globaltensor._gate.plugin import Gate

        config.pluginmanager.register(Gate(config), "globaltensor-gate")
    elif config.getoption("doctest_backend") is not None:
        raise pytest.UsageError("--doctest-backend needs --doctest-ranks=N as well.")
