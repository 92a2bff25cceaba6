"""The key-value store of a simulation. A rank that waits for a key lets the others run."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from globaltensor._world.baton import Awaited, calling_rank
from globaltensor._world.interface import Intent
from globaltensor._world.rendezvous import dist


class SimulatedStore(dist.Store):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._awaited: dict[str, list[Awaited]] = defaultdict(list)

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _as_bytes(value)
        for awaited in self._awaited.pop(key, ()):
            calling_rank().simulation.end(awaited)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            while key not in self._values:
                self._awaited[key].append(awaited := Awaited())
                calling_rank().wait(awaited, Intent("a wait", f"for the store's key {key!r}"))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        if not amount:
            calling_rank().give_way()  # a rank that polls a counter needs the others to raise it
        self.set(key, str(total := int(self._values.get(key, 0)) + amount))
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        if self._values.get(key, b"") == _as_bytes(expected):
            self.set(key, desired)
        return self._values.get(key, _as_bytes(expected))

    def check(self, keys: Sequence[str]) -> bool:
        calling_rank().give_way()
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> "SimulatedStore":
        return self


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
