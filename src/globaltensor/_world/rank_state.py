"""Process-wide state of which each simulated rank has its own copy."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch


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
