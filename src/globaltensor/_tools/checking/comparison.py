"""Pairing each tensor of the parallel run with the plain run's.

Plain runs may differ by rank, so they must never decide whether a rank communicates.
"""

import math
from collections.abc import Iterator

from globaltensor._state import fingerprints
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.checking.copies import Copies, copies_of, gradient_copies, share
from globaltensor._tools.checking.report import Finding, Judge, largest_of
from globaltensor._tools.checking.runs import Outcome, ParallelRun
from globaltensor._tools.checking.sources import Source, Sources
from globaltensor._world.errors import name_ranks

_NO_WHOLE = "local and not the same on every rank, so it has no whole value"


class Comparison:
    def __init__(
        self, judge: Judge, parallel: ParallelRun, plain: Outcome, reference: Sources | None
    ) -> None:
        self._judge, self._parallel, self._plain = judge, parallel, plain
        self._reference = reference
        self._largest = largest_of(plain.gradients.values())

    def findings(self, sources: Sources) -> Iterator[Finding]:
        yield from self._of_trusted()
        yield from self._of_outputs()
        for source in sources:
            yield from self._of_source(source)

    def _of_trusted(self) -> Iterator[Finding]:
        data_fingerprints: dict[tuple[str, object], dict[int, int]] = {}
        for rank, trusted in enumerate(share(tuple(self._parallel.trusted.items()))):
            for key, fingerprint in trusted:
                data_fingerprints.setdefault(key, {})[rank] = fingerprint
        for (name, _), by_rank in data_fingerprints.items():
            if len(set(by_rank.values())) > 1:
                problem = f"global_mode reads it as B, but it differs among {name_ranks(by_rank)}"
                yield Finding(name, math.nan, False, problem)

    def _of_outputs(self) -> Iterator[Finding]:
        actual, expected = self._parallel.outputs, self._plain.outputs
        for name, output in actual.items():
            copies = copies_of(output)
            if name in expected:
                yield self._judge.compare(name, copies, expected[name])
            else:
                yield Finding(name, math.nan, False, "the plain run does not return it")
        for name in self._parallel.opaque:
            yield Finding(name, math.nan, True, "not compared: it is no tensor or container")
        for name in expected:
            if name not in actual:
                yield Finding(name, math.nan, False, "only the plain run returns it")

    def _of_source(self, source: Source) -> Iterator[Finding]:
        before, after = copies_of(source.tensor), copies_of(source.twin)
        gradient = gradient_copies(source.tensor, self._parallel.gradients.get(id(source.tensor)))
        other = self._counterpart(source)
        if other is None and not source.is_named and self._reference is None:
            return  # the parallel run made it, out of sight
        lack = "the reference has no such tensor"
        start = self._judge.compare(source.name, before, None)
        if not start.ok and isinstance(source.tensor, GlobalTensor):
            yield start
        elif not start.ok:
            other, lack = None, _NO_WHOLE
            if source.is_input and self._reference is None:
                yield start._replace(remark=f"{_NO_WHOLE}; pass a global one")
        if other and (
            self._plain.was_written(other) or _fingerprints_of(after) != _fingerprints_of(before)
        ):
            final = self._plain.finals[id(other.tensor)]
            yield self._judge.compare(f"{source.name} afterwards", after, final)

        name = f"{source.name}.grad"
        if other and other.tensor.requires_grad and not self._plain.no_backward:
            expected = self._plain.gradients.get(id(other.tensor))
            if source.tensor.requires_grad and (gradient is not None or expected is not None):
                yield self._judge.compare_gradient(name, gradient, expected, self._largest)
        elif gradient is not None:
            found = self._judge.compare(name, gradient, None)
            reason = self._plain.no_backward or ("the reference's is frozen" if other else lack)
            yield Finding(name, math.nan, True, f"not compared: {reason}") if found.ok else found

    def _counterpart(self, source: Source) -> Source | None:
        """Return the source that plays this one's part in the plain run."""
        if source.is_input or id(source.tensor) in self._plain.used:
            return source
        if self._reference is None:
            return source if source.is_named else None
        return self._reference.like(source)


def _fingerprints_of(copies: Copies) -> list[int]:
    return [fingerprints.of_data(copy) for copy in copies.values()]
