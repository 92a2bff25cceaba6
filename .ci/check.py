"""Run the named parts of the project's checks, or all of them. tox calls this."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
GATE = "pytest -q --doctest-ranks=2 src docs README.md"
PARTS = {
    "lint": ["ruff check .", "ruff format --check .", "lint-imports"],
    "types": ["mypy"],
    "gate": [GATE],
    "gate-processes": [f"{GATE} --doctest-backend=processes"],
    # Examples draw the pictures, so a page can change when its source has not.
    "site": ["sphinx-build -q -W -E -c . -d build/doctrees docs build/site"],
    "tests": ["pytest -q -n 2 --dist worksteal"],
}


def passes(command: str) -> bool:
    print(f"$ {command}", flush=True)
    program, *arguments = command.split()
    installed = Path(sys.executable).with_name(program)
    return subprocess.run([installed, *arguments], cwd=ROOT).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tox --", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")

    verdicts = []
    for name in names:
        began = time.monotonic()
        results = [passes(command) for command in PARTS[name]]
        verdicts.append((name, all(results), time.monotonic() - began))
    for name, passed, seconds in verdicts:
        print(f"{name}: {'ok' if passed else 'FAILED'} ({seconds:.0f} s)")
    return 0 if all(passed for _, passed, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
