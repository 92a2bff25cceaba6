"""The pytest side of the gate: files become collectors, and transcripts become tests."""

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from globaltensor._gate.accepting import Edit, Original, apply
from globaltensor._gate.examples import MalformedExampleError, Transcript
from globaltensor._gate.finding import PythonFile, read_page
from globaltensor._gate.flags import LEFT_OUT
from globaltensor._gate.grouping import parse
from globaltensor._gate.judging import Judge
from globaltensor._gate.measuring import Measurements
from globaltensor._gate.parsing import Text
from globaltensor._gate.pytest_private import DOCTEST_COLLECTORS, LazyModule
from globaltensor._gate.referee import Referee
from globaltensor._gate.reporting import reports
from globaltensor._gate.running import copy_for_a_rank, run_transcript
from globaltensor._gate.settings import Settings
from globaltensor._live.pool import Pool, TooManyProcesses
from globaltensor._live.ranks import RanksLost, SimulatedRanks, Task

_PAGES = (".rst", ".md")
_RUN_WHEN_IMPORTED = ("__main__.py", "setup.py")
_BY_HAND = "This output cannot be written into the file without harm. Change it by hand.\n"


class Gate:
    """The plugin object, which exists only when a number of ranks is set."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, Settings(config)
        self._pools: dict[int, Pool] = {}
        self._measurements = Measurements()
        self._unreported: list[Edit] = []
        self._edits: dict[str, list[Edit]] = defaultdict(list)
        self._summary: list[str] = []

    def pytest_unconfigure(self) -> None:
        for pool in self._pools.values():
            pool.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        """Take over the files that pytest's doctest plugin would run on one rank."""
        found = yield
        if not self._settings.covers(file_path):
            return found
        others = [node for node in found if not isinstance(node, DOCTEST_COLLECTORS)]
        is_ours = file_path.suffix == ".py" or file_path.suffix.lower() in _PAGES
        if is_ours or len(others) < len(found):
            others.append(ExampleFile.from_parent(parent, path=file_path, gate=self))
        return others

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._measurements.hand_over()  # before pytest-cov stops measuring

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # Only a report reaches the main process of pytest-xdist, which alone writes files.
        vars(report)["doctest_edits"], self._unreported = list(map(tuple, self._unreported)), []
        is_verdict = call.excinfo and call.excinfo.errisinstance(pytest.fail.Exception)
        if isinstance(item, ExampleTest) and is_verdict:
            call.excinfo = None  # --pdb has stopped in the example, and must not stop in the gate
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(self._config, "workerinput"):
            for edit in map(Edit._make, vars(report).get("doctest_edits", ())):
                self._edits[edit.path].append(edit)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for path, edits in sorted(self._edits.items()):
            shown, count = _shown(Path(path), self._config), len({edit.start for edit in edits})
            try:
                apply(edits)
                self._summary.append(f"{shown}: rewrote {count} output{'s' * (count > 1)}")
            except OSError as error:
                self._summary.append(f"{shown}: NOT rewritten, as {error}")
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.section("--doctest-accept")
            terminalreporter.line("\n".join(self._summary))

    def check(
        self, file: "ExampleFile", transcript: Transcript, doctest_namespace: dict[str, Any]
    ) -> None:
        """Run ``transcript`` and fail if any rank does not do what it says."""
        settings = self._settings
        if all(example.flags_on & LEFT_OUT for example in transcript.checked):
            pytest.skip("every example is marked +SKIP")
        transcript = replace(transcript, examples=settings.setup + transcript.examples)
        judge = Judge(
            transcript, transcript.ranks or settings.ranks, settings.flags, settings.checker
        )
        referee = Referee(judge, settings, self._config)
        variables = [copy_for_a_rank(doctest_namespace) for _ in range(judge.world_size)]
        task = partial(run_transcript, transcript, file.imported, variables)
        reasons = self._run(judge, task, referee)
        if referee.has_quit:
            pytest.exit("Quitting debugger")
        if skips := [reason for reason in reasons if reason is not None]:
            pytest.skip(skips[0])
        failures = reports(judge, referee.observations)
        if file.original:
            self._accept(file.original, judge, referee, failures)
        if failures:
            raise _failure(
                "\n".join(list(failures.values())[: None if settings.reports_all else 1])
            )
        if not any(
            transcript.examples[x.position] in transcript.checked for x in referee.observations
        ):
            pytest.skip("every example is left out by :skipif:")

    def _run(self, judge: Judge, task: Task[str | None], referee: Referee) -> list[str | None]:
        transcript, size = judge.transcript, judge.world_size
        place = f"{transcript.path}:{transcript.checked[0].line}"
        is_simulated = (transcript.backend or self._settings.backend) == "simulated"
        try:
            if is_simulated:
                return SimulatedRanks(size).run_afresh(task, referee)
            if size not in self._pools:
                self._pools[size] = Pool(size)
            return self._measurements.run_afresh(self._pools[size], task, referee)
        except RanksLost as loss:
            referee.blame(loss)
            return []
        except pickle.PicklingError as error:
            raise _failure(
                f"{place}: doctest_namespace cannot be sent to a process: {error}"
            ) from None
        except TooManyProcesses as error:
            raise _failure(f"{place}: {error}") from None
        finally:
            referee.stderr.finish()
            if referee.is_broken and not is_simulated and size in self._pools:
                self._pools[size].close()  # a rank may have begun a call that the others never made

    def _accept(
        self, original: Original, judge: Judge, referee: Referee, failures: dict[int, str]
    ) -> None:
        """Take the failures that are a matter of text, up to the first that is not."""
        broken = [seen.position for seen in referee.observations if judge.is_broken(seen)]
        for position in [at for at in failures if not broken or at < min(broken)]:
            lines = judge.corrected(position, referee.observations)
            if edit := original.edit(judge.transcript.examples[position], lines):
                self._unreported.append(edit)
                del failures[position]
            else:
                failures[position] += _BY_HAND


class ExampleFile(LazyModule):
    """A page or a module. Only a module with examples is imported."""

    def __init__(self, *, gate: Gate, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = gate
        self.original: Original | None = None

    def collect(self) -> Iterable[pytest.Item]:
        encoding = self.config.getini("doctest_encoding")
        if self.config.getoption("doctest_accept"):
            self.original = Original(self.path, encoding)
        try:
            texts = self._texts() if self.path.suffix == ".py" else [read_page(self.path, encoding)]
        except (MalformedExampleError, SyntaxError, UnicodeDecodeError) as error:
            raise self.CollectError(f"{self.path} cannot be read: {error}") from None
        uses: Counter[str] = Counter()
        for text in texts:
            for line, test in self._tests(text):
                uses[text.name] += 1
                name = text.name if uses[text.name] == 1 else f"{text.name}[{uses[text.name]}]"
                yield ExampleTest.from_parent(self, name=name, callobj=test, line=line)

    def _texts(self) -> list[Text]:
        source = PythonFile(self.path)
        texts = source.docstrings()
        if (texts or source.may_attach_examples()) and self.path.name not in _RUN_WHEN_IMPORTED:
            self._import()
            texts += source.attached()
        return sorted(texts, key=lambda text: list(text.lines or ()))

    def _import(self) -> None:
        try:
            self.import_file()
        except self.CollectError:
            if self.config.getoption("doctest_ignore_import_errors"):
                pytest.skip(f"unable to import {self.path}")
            raise

    def _tests(self, text: Text) -> Iterator[tuple[int, Callable[..., None]]]:
        try:
            transcripts = parse(text, _shown(self.path, self.config))
        except MalformedExampleError as error:
            # A collection error would keep all other examples from running.
            yield error.line, partial(pytest.fail, str(error), False)
            return
        for transcript in transcripts:
            yield transcript.checked[0].line, partial(self._gate.check, self, transcript)


class ExampleTest(pytest.Function):
    """One transcript. Being a function, it gets autouse fixtures and ``doctest_namespace``."""

    def __init__(self, *, line: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._line = line

    def reportinfo(self) -> tuple[os.PathLike[str], int, str]:
        return self.path, self._line - 1, f"[doctest] {self.name}"


def _shown(path: Path, config: pytest.Config) -> str:
    start = config.invocation_params.dir
    return str(path.relative_to(start) if path.is_relative_to(start) else path)


def _failure(message: str) -> BaseException:
    # Examples can print lone surrogates, which pytest-xdist cannot send.
    return pytest.fail.Exception(message.encode(errors="backslashreplace").decode(), pytrace=False)
