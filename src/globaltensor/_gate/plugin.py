"""The pytest side of the gate: files become collectors, and transcripts become tests."""

import doctest
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from globaltensor._gate.finding import PythonFile, Text, read_page
from globaltensor._gate.judging import Judge
from globaltensor._gate.parsing import MalformedExampleError, Transcript, parse, rank_count
from globaltensor._gate.pool import Pool, PoolError
from globaltensor._gate.pytest_private import (
    DOCTEST_COLLECTORS,
    LazyModule,
    configured_flags,
    output_checker,
)
from globaltensor._gate.running import Outcome, run_simulated
from globaltensor._world.errors import OutOfStepError

_PAGES = (".rst", ".md")
_RUN_WHEN_IMPORTED = ("__main__.py", "setup.py")
_LONGEST_TIMEOUT_S = 86_400


class Gate:
    """The plugin object, which exists only when ``--doctest-ranks`` is given."""

    def __init__(self, config: pytest.Config) -> None:
        if not config.pluginmanager.has_plugin("doctest"):
            raise pytest.UsageError("--doctest-ranks needs pytest's own doctest plugin.")
        try:
            self._world_size = rank_count(config.getoption("doctest_ranks"))
        except ValueError as error:
            raise pytest.UsageError(f"--doctest-ranks: {error}") from None
        self._checker = output_checker()  # this also registers NUMBER and pytest's other flags
        try:
            self._flags = configured_flags(config)
        except KeyError as error:
            raise pytest.UsageError(f"doctest_optionflags: there is no flag {error}.") from None
        self._timeout = config.getoption("doctest_timeout")
        if not 0 < self._timeout <= _LONGEST_TIMEOUT_S:
            raise pytest.UsageError(
                f"--doctest-timeout must be above 0 and at most {_LONGEST_TIMEOUT_S} seconds, "
                f"not {self._timeout:g}."
            )
        self._backend = config.getoption("doctest_backend") or "simulated"
        self._report_all = config.getoption("doctest_continue_on_failure")
        self._pools: dict[int, Pool] = {}

    def pytest_unconfigure(self) -> None:
        for pool in self._pools.values():
            pool.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        """Take over the files that pytest's doctest plugin would run on one rank."""
        found = yield
        others = [node for node in found if not isinstance(node, DOCTEST_COLLECTORS)]
        is_ours = file_path.suffix == ".py" or file_path.suffix.lower() in _PAGES
        if is_ours or len(others) < len(found):
            others.append(ExampleFile.from_parent(parent, path=file_path, gate=self))
        return others

    def check(
        self, transcript: Transcript, module: ModuleType | None, doctest_namespace: dict[str, Any]
    ) -> None:
        """Run ``transcript`` and fail if any rank does not do what it says."""
        wanted = [example for example in transcript.examples if not example.flags_on & doctest.SKIP]
        if not wanted:
            pytest.skip("every example is marked +SKIP")
        transcript = replace(transcript, examples=wanted)
        judge = Judge(transcript, transcript.ranks or self._world_size, self._flags, self._checker)
        try:
            outcomes = self._run(judge, module, doctest_namespace)
            for outcome in outcomes:
                if outcome.skipped is not None:
                    pytest.skip(outcome.skipped)
            reports = judge.reports(outcomes)
        except (OutOfStepError, PoolError) as error:
            reports = [f"{transcript.path}:{wanted[0].line}: {error}"]
        if reports:
            _fail("\n".join(reports if self._report_all else reports[:1]))

    def _run(
        self, judge: Judge, module: ModuleType | None, variables: dict[str, Any]
    ) -> list[Outcome]:
        transcript, size = judge.transcript, judge.world_size
        if (transcript.backend or self._backend) == "simulated":
            return run_simulated(transcript, size, (vars(module) if module else {}) | variables)
        if size not in self._pools:
            self._pools[size] = Pool(size, self._timeout)
        return self._pools[size].run(transcript, module, variables, judge.complaint)


class ExampleFile(LazyModule):
    """A page or a module. Only a module with examples is imported."""

    def __init__(self, *, gate: Gate, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = gate

    def collect(self) -> Iterable[pytest.Item]:
        try:
            texts = self._texts()
        except (MalformedExampleError, SyntaxError, UnicodeDecodeError) as error:
            raise self.CollectError(f"{self.path} cannot be read: {error}") from None
        uses: Counter[str] = Counter()
        for text in texts:
            for line, test in self._tests(text):
                uses[text.name] += 1
                name = text.name if uses[text.name] == 1 else f"{text.name}[{uses[text.name]}]"
                yield ExampleTest.from_parent(self, name=name, callobj=test, line=line)

    def _texts(self) -> list[Text]:
        if self.path.suffix != ".py":
            return [read_page(self.path, self.config.getini("doctest_encoding"))]
        source = PythonFile(self.path)
        texts = source.docstrings()
        if (texts or source.may_attach_examples()) and self.path.name not in _RUN_WHEN_IMPORTED:
            self._import()
            texts += source.attached()
        return sorted(texts, key=lambda text: text.prompt_lines or [])

    def _import(self) -> None:
        try:
            self.import_file()
        except self.CollectError:
            if self.config.getoption("doctest_ignore_import_errors"):
                pytest.skip(f"unable to import {self.path}")
            raise

    def _tests(self, text: Text) -> Iterator[tuple[int, Callable[..., None]]]:
        try:
            transcripts = parse(text.content, self._shown_path(), text.prompt_lines)
        except MalformedExampleError as error:
            # A collection error would keep all other examples from running.
            yield error.line, partial(_fail, str(error))
            return
        for transcript in transcripts:
            yield transcript.examples[0].line, partial(self._gate.check, transcript, self.imported)

    def _shown_path(self) -> str:
        start = self.config.invocation_params.dir
        return str(self.path.relative_to(start) if self.path.is_relative_to(start) else self.path)


class ExampleTest(pytest.Function):
    """One transcript. Being a function, it gets autouse fixtures and ``doctest_namespace``."""

    def __init__(self, *, line: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._line = line

    def reportinfo(self) -> tuple[os.PathLike[str], int, str]:
        return self.path, self._line - 1, f"[doctest] {self.name}"


def _fail(message: str) -> None:
    pytest.fail(message, pytrace=False)
