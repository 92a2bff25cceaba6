"""Process-wide state of which each simulated rank has its own copy."""

import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from globaltensor._world.rendezvous import NO_PORT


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
        *owners, name = self.path.split(".")
        for each in owners:
            owner = getattr(owner, each, None)
        return (owner, name) if hasattr(owner, name) else None


_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"),
)


def _launcher_variables(rank: int, size: int) -> dict[str, str]:
    """Return the environment variables that torchrun would give a rank on a single machine."""
    threads = os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())
    values = rank, rank, 0, size, size, "127.0.0.1", NO_PORT, threads
    return dict(zip(_LAUNCHER_VARIABLES, map(str, values), strict=True))


class LibraryState(NamedTuple):
    """What tells libraries which rank they serve: the environment, and their own variables."""

    environment: Mapping[str, str | None]
    variables: Sequence[Variable]
    values: Mapping[Variable, Any]

    @classmethod
    def capture(cls, variables: Sequence[Variable]) -> Self:
        environment = {name: os.environ.get(name) for name in _LAUNCHER_VARIABLES}
        found = ((variable, variable.find()) for variable in variables)
        return cls(environment, variables, {each: getattr(*at) for each, at in found if at})

    def at_start(self, rank: int, size: int) -> Self:
        """Return the state of a new rank, given that of the program which starts it."""
        values = {variable: variable.first_value(value) for variable, value in self.values.items()}
        return self._replace(environment=_launcher_variables(rank, size), values=values)

    def restore(self) -> None:
        for name, text in self.environment.items():
            if text is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != text:
                os.environ[name] = text
        for variable in self.variables:
            if at := variable.find():
                is_known = variable in self.values
                value = self.values[variable] if is_known else variable.first_value(getattr(*at))
                setattr(*at, value)


class RankState(NamedTuple):
    stdout: Any
    stderr: Any
    argv: list[str]
    main_module: ModuleType
    default_dtype: torch.dtype
    torch_random: torch.Tensor
    cuda_random: list[torch.Tensor]
    python_random: tuple[Any, ...]
    numpy_generator: np.random.BitGenerator
    # Swapping the bit generator alone is faster, but drops the spare value of `randn`.
    numpy_random: dict[str, Any]

    @classmethod
    def capture(cls) -> Self:
        return cls(
            sys.stdout,
            sys.stderr,
            sys.argv,
            sys.modules["__main__"],
            torch.get_default_dtype(),
            torch.get_rng_state(),
            torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            random.getstate(),
            np.random.get_bit_generator(),  # type: ignore[attr-defined]
            dict(np.random.get_state(legacy=False)),
        )

    def restore(self) -> None:
        sys.stdout, sys.stderr, sys.argv = self.stdout, self.stderr, self.argv
        sys.modules["__main__"] = self.main_module
        torch.set_default_dtype(self.default_dtype)
        torch.set_rng_state(self.torch_random)
        torch.cuda.set_rng_state_all(self.cuda_random)
        random.setstate(self.python_random)
        np.random.set_bit_generator(self.numpy_generator)  # type: ignore[attr-defined]
        np.random.set_state(self.numpy_random)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards, the global random generators are as they were."""
    state = RankState.capture()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        state.restore()


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, ``random`` and NumPy."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
