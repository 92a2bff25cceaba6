"""Compiles and loads ``native.cpp``. Nothing here imports torch, which must find it loaded."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
BUILT = SOURCE.parents[3] / "build" / "pretend_cuda"
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def is_needed():
    return not any(TORCH.glob("lib/*torch_cuda*"))


@cache
def load():
    if "torch" in sys.modules:
        raise ImportError("Import pretend_cuda before torch, as in `pytest -p pretend_cuda`.")
    inputs = SOURCE.read_text(), TORCH, importlib.metadata.version("torch")
    library = BUILT / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _compile(library)
    return ctypes.CDLL(str(library))


def _compile(library):
    BUILT.mkdir(parents=True, exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}")
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include"]
    linker = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
    subprocess.run([*compiler, SOURCE, "-o", unfinished, *linker], check=True)
    unfinished.replace(library)
