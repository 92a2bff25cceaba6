"""If coverage.py measures this process, it also gets the lines that examples run on processes."""

import sys
import warnings
from functools import partial
from typing import Any

from globaltensor._live.audience import Audience
from globaltensor._live.interpreter import Interpreter
from globaltensor._live.ranks import Ranks, Result, Task

_OPTIONS = "branch", "source", "source_pkgs", "source_dirs", "include", "omit", "relative_files"


class Measurements:
    def __init__(self) -> None:
        self._data: list[bytes] = []

    def run_afresh(self, pool: Ranks, task: Task[Result], audience: Audience) -> list[Result]:
        if not (own := _running_coverage()):
            return pool.run_afresh(task, audience)
        options = {f"run:{name}": own.get_option(f"run:{name}") for name in _OPTIONS}
        answers = pool.run_afresh(partial(_measured, task, options), audience)
        self._data += [data for _, data in answers]
        return [result for result, _ in answers]

    def hand_over(self) -> None:
        if self._data and (own := _running_coverage()):
            # It would warn of modules that this process has not imported.
            with warnings.catch_warnings(action="ignore"):
                target = own.get_data()
            while self._data:
                part = sys.modules["coverage"].CoverageData(no_disk=True)
                part.loads(self._data.pop())
                target.update(part)
                part.close(force=True)


def _running_coverage() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


def _measured(
    task: Task[Result], options: dict[str, Any], interpreter: Interpreter
) -> tuple[Result, bytes]:
    from coverage import Coverage

    measurement = Coverage(data_file=None, config_file=False)
    for name, value in options.items():
        measurement.set_option(name, value)
    with warnings.catch_warnings(action="ignore"):
        measurement.start()
    try:
        result = task(interpreter)
    finally:
        measurement.stop()
    with warnings.catch_warnings(action="ignore"):
        data = measurement.get_data()
    dumped = data.dumps()
    data.close(force=True)
    return result, dumped
