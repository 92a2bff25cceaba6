"""Process-wide state of which each simulated rank has its own copy."""

import builtins
import contextvars
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from globaltensor import _torch_private
from globaltensor._world.rendezvous import NO_PORT, mark_of_rank
from globaltensor._world.threads import set_numpy_generator

_environment: Any = os.environ
_get_numpy_state, _set_numpy_state = np.random.get_state, np.random.set_state
_set_python_state, _set_torch_state = random.setstate, torch.set_rng_state


class Variable(NamedTuple):
    """A global variable of a library, which a rank may be the first to import."""

    module: str
    path: str
    # Given the variable's present value, returns that with which a rank starts.
    first_value: Callable[[Any], Any]

    def find(self) -> tuple[Any, str] | None:
        """Return the object that has the variable and its name there, if it exists yet."""
        if (owner := sys.modules.get(self.module)) is None:
            return None
        name = self.path
        while "." in name:
            outer, _, name = name.partition(".")
            owner = getattr(owner, outer, None)
        return (owner, name) if hasattr(owner, name) else None


class LibraryState(NamedTuple):
    """The variables in which libraries keep what they know of a rank."""

    variables: Sequence[Variable]
    values: Mapping[Variable, Any]

    @classmethod
    def capture(cls, variables: Sequence[Variable]) -> Self:
        found = ((variable, variable.find()) for variable in variables)
        return cls(variables, {each: getattr(*at) for each, at in found if at})

    def at_start(self) -> Self:
        """Return the state of a new rank, given that of the program which starts it."""
        values = {variable: variable.first_value(value) for variable, value in self.values.items()}
        return self._replace(values=values)

    def restore(self) -> None:
        for variable in self.variables:
            if at := variable.find():
                is_known = variable in self.values
                value = self.values[variable] if is_known else variable.first_value(getattr(*at))
                setattr(*at, value)


@dataclass(frozen=True, eq=False)
class Setting:
    """A part of the process that a program can change. What is read is a copy."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> Setting:
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _module(name: str) -> Setting:
    def write(module: Any) -> None:
        sys.modules[name] = module or sys.modules["__main__"]

    return Setting(partial(sys.modules.get, name), write)


def _contents(table: MutableMapping[Any, Any]) -> Setting:
    def write(contents: Mapping[Any, Any]) -> None:
        table.clear()
        table.update(contents)

    return Setting(lambda: dict(table) if table else {}, write)


def _write_environment(encoded: Mapping[Any, Any]) -> None:
    for name in _environment._data.keys() - encoded.keys():
        del _environment[os.fsdecode(name)]
    for name, text in encoded.items() - _environment._data.items():
        _environment[os.fsdecode(name)] = os.fsdecode(text)


def _read_directory() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return None


def _write_directory(path: str | None) -> None:
    if path and os.path.isdir(path):  # noqa: PTH112
        os.chdir(path)


def _write_filters(filters: Sequence[Any]) -> None:
    warnings.filters = []
    warnings.resetwarnings()  # Python must forget which warnings the old filters have let pass
    warnings.filters = list(filters)


def _read_context() -> dict[Any, tuple[int, Any]]:
    # With the id first, a comparison never asks a value, which may be an array, for equality.
    return {variable: (id(x), x) for variable, x in contextvars.copy_context().items()}


def _write_context(values: Mapping[Any, tuple[int, Any]]) -> None:
    for variable, (_, value) in values.items():
        variable.set(value)


def _read_numpy() -> tuple[Any, ...]:
    # Swapping the bit generator alone is faster, but drops the spare value of `randn`.
    return np.random.get_bit_generator(), _get_numpy_state(legacy=False)  # type: ignore[attr-defined]


def _write_numpy(saved: tuple[Any, ...]) -> None:
    if saved[0] is not np.random.get_bit_generator():  # type: ignore[attr-defined]
        set_numpy_generator(saved[0])
    _set_numpy_state(saved[1])


def _read_cuda() -> Any:
    if torch.cuda.is_initialized():
        return torch.cuda.get_rng_state_all()
    return _torch_private.pending_cuda_seeds()


def _write_cuda(saved: Any) -> None:
    if isinstance(saved, list):
        torch.cuda.set_rng_state_all(saved)
    else:
        _torch_private.set_pending_cuda_seeds(saved)


TORCH_RANDOM = Setting(torch.get_rng_state, _set_torch_state)
CUDA_RANDOM = Setting(_read_cuda, _write_cuda)
PYTHON_RANDOM = Setting(random.getstate, _set_python_state)
NUMPY_RANDOM = Setting(_read_numpy, _write_numpy)
GENERATORS = TORCH_RANDOM, CUDA_RANDOM, PYTHON_RANDOM, NUMPY_RANDOM

STREAMS = _attribute(sys, "stdout"), _attribute(sys, "stderr")
DIRECTORY = Setting(_read_directory, _write_directory)
# Scripts replace `print` to silence all ranks but one.
SURROUNDINGS = *STREAMS, _attribute(builtins, "print"), DIRECTORY
# Decoding every variable at every turn would take as long as the rest together.
ENVIRONMENT = Setting(lambda: _environment._data.copy(), _write_environment)
WARNING_FILTERS = Setting(lambda: list(warnings.filters), _write_filters)
SETTINGS = (
    *SURROUNDINGS,
    ENVIRONMENT,
    WARNING_FILTERS,
    *(_attribute(warnings, name) for name in ("showwarning", "_showwarnmsg_impl")),
    *(_attribute(sys, name) for name in ("stdin", "excepthook")),
    Setting(lambda: list(sys.argv), lambda argv: setattr(sys, "argv", list(argv))),
    *map(_module, ("__main__", "__mp_main__")),
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    *(Setting(*pair) for pair in _torch_private.process_flags()),
    *(_attribute(*place) for place in _torch_private.PROCESS_VARIABLES),
    *map(_contents, _torch_private.PROCESS_TABLES),
)
# A rank is a thread, so these need no swapping. NumPy keeps its settings in context variables.
THREAD_SETTINGS = (
    *(Setting(*pair) for pair in _torch_private.thread_flags()),
    Setting(_read_context, _write_context),
)


class RankState(dict[Setting, Any]):
    @classmethod
    def capture(cls, also: Sequence[Setting] = ()) -> Self:
        return cls({setting: setting.read() for setting in (*SETTINGS, *GENERATORS, *also)})

    def at_start(self, rank: int, size: int, streams: Sequence[Any]) -> Self:
        """Return the state of a new rank, with the variables that torchrun would give it."""
        variables = {
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
            "GROUP_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": NO_PORT,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(torch.get_num_threads())),
        }
        variables |= mark_of_rank(variables)
        encoded = {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}
        own = {ENVIRONMENT: self[ENVIRONMENT] | encoded, **dict(zip(STREAMS, streams, strict=True))}
        return type(self)(self | own)

    def restore(self) -> None:
        for setting in SETTINGS:
            if setting.read() != self[setting]:
                setting.write(self[setting])
        for generator in GENERATORS:
            generator.write(self[generator])


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards, the global random generators are as they were."""
    states = {generator: generator.read() for generator in GENERATORS}
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.write(state)


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, ``random`` and NumPy."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
