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


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("doctest_ranks") is not None:
        from globaltensor._tools.gate.plugin import Gate

        config.pluginmanager.register(Gate(config), "globaltensor-gate")
