"""The gate's options, from the command line and from pytest's configuration file."""

import doctest
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pytest

from globaltensor._gate.examples import MalformedExampleError, rank_setup
from globaltensor._gate.pytest_private import configured_flags, output_checker
from globaltensor._live.notation import backend_name, rank_count

Value = TypeVar("Value")

_LONGEST_TIMEOUT_S = 86_400


class Settings:
    def __init__(self, config: pytest.Config) -> None:
        if not config.pluginmanager.has_plugin("doctest"):
            raise pytest.UsageError("--doctest-ranks needs pytest's own doctest plugin.")
        self.ranks = _either(config, "doctest_ranks", rank_count)
        self.backend = _either(config, "doctest_backend", backend_name)
        self.checker: doctest.OutputChecker = output_checker()  # this registers pytest's flags
        try:
            self.flags: int = configured_flags(config)
        except KeyError as error:
            raise pytest.UsageError(f"doctest_optionflags: there is no flag {error}.") from None
        self.timeout: float = config.getoption("doctest_timeout")
        if not 0 < self.timeout <= _LONGEST_TIMEOUT_S:
            raise pytest.UsageError(
                f"--doctest-timeout must be above 0 and at most {_LONGEST_TIMEOUT_S} seconds, "
                f"not {self.timeout:g}."
            )
        self.reports_all: bool = config.getoption("doctest_continue_on_failure")
        self.debugs: bool = config.getoption("usepdb", False)
        try:
            self.setup = rank_setup(config.getini("doctest_rank_setup"), "doctest_rank_setup")
        except MalformedExampleError as error:
            raise pytest.UsageError(str(error)) from None
        self._paths: list[Path] = [path.resolve() for path in config.getini("doctest_rank_paths")]
        if missing := [path for path in self._paths if not path.exists()]:
            raise pytest.UsageError(f"doctest_rank_paths: there is no {missing[0]}.")

    def covers(self, path: Path) -> bool:
        return not self._paths or any(map(path.resolve().is_relative_to, self._paths))


def _either(config: pytest.Config, name: str, read: Callable[[str], Value]) -> Value:
    """The command line overrides the configuration file."""
    given: Any = config.getoption(name)
    try:
        return read(str(config.getini(name) if given is None else given))
    except ValueError as error:
        source = name if given is None else f"--{name.replace('_', '-')}"
        raise pytest.UsageError(f"{source}: {error}") from None
