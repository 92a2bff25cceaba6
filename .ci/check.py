"""Run the named parts of the project's checks, or all of them. tox calls this."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, STDOUT

ROOT = Path(__file__).parents[1]
GATE = "pytest -q --doctest-ranks=2 src docs README.md"
PARTS = {
    "lint": ["ruff check .", "ruff format --check .", "lint-imports --no-logo"],
    "types": ["mypy"],
    "gate": [GATE],
    "gate-processes": [f"{GATE} --doctest-backend=processes"],
    # Examples draw the pictures, so a page can change when its source has not.
    "site": ["python .ci/docs_only.py -q -W -E -c . -d build/doctrees docs build/site"],
    # The pretend device must be there before torch, and so needs a process of its own.
    "cuda": ["pytest -q -p pretend_cuda tests/cuda tests/world/test_devices.py -k cuda"],
    "tests": ["pytest -q -n 2 --dist worksteal"],
}


def run(name: str) -> tuple[bool, float]:
    """Run a part, and print its output in one piece. Return whether it passed, and its seconds."""
    began, passed = time.monotonic(), True
    for command in PARTS[name]:
        program, *arguments = command.split()
        installed = Path(sys.executable).with_name(program)
        done = subprocess.run(
            [installed, *arguments], cwd=ROOT, stdout=PIPE, stderr=STDOUT, errors="replace"
        )
        print(f"$ {command}\n{done.stdout}", end="", flush=True)
        passed &= done.returncode == 0
    return passed, time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(prog="tox --", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")

    # The tests keep two cores busy by themselves. The other parts run two at a time, and from
    # the last, as the slow ones are listed last and should not be left to run alone.
    light = [name for name in reversed(names) if name != "tests"]
    with ThreadPoolExecutor(2) as pool:
        verdicts = dict(zip(light, pool.map(run, light), strict=True))
    if "tests" in names:
        verdicts["tests"] = run("tests")
    for name, (passed, seconds) in verdicts.items():
        print(f"{name}: {'ok' if passed else 'FAILED'} ({seconds:.0f} s)")
    return 0 if all(passed for passed, _ in verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
