"""Is it still right: a parallel run against a plain one on the whole values."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

from globaltensor._naming import public
from globaltensor._tensor import fingerprint
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.checking.copies import (
    CAUSE,
    Copies,
    copies_of,
    same_on_all_ranks,
    share,
    sum_of,
)
from globaltensor._tools.checking.report import Finding, Judge, Report, largest_of
from globaltensor._tools.checking.runs import Outcome, ParallelRun, run_plain
from globaltensor._tools.checking.sources import Source, Sources
from globaltensor._tools.plain import whole_copy
from globaltensor._torch_private import without_torch_function
from globaltensor._world.errors import name_ranks

__all__ = ["check"]


@public("globaltensor.check")
def check(
    fn_or_module: Callable[..., Any],
    /,
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Compare a parallel program with a plain run on the whole values, gradients included."""
    _check_arguments(fn_or_module, reference, rtol=rtol, atol=atol)
    sources, others = Sources(fn_or_module, inputs), Sources(reference, ())
    run = ParallelRun(sources)
    parallel = run.outcome(fn_or_module, inputs)
    with without_torch_function():
        everything = [*sources, *others]
        same_on_all_ranks("use the same tensors", [source.description for source in everything])
        wholes = {id(x.tensor): whole_copy(x.tensor, "cpu", CAUSE) for x in everything}
    function = fn_or_module if reference is None else reference
    plain = run_plain(function, inputs, [sources, others], wholes, run)
    with without_torch_function():
        judge = Judge(rtol, atol)
        findings = [
            *_trust_findings(run),
            *_output_findings(judge, parallel, plain),
            *_source_findings(judge, sources, None if reference is None else others, run, plain),
        ]
        # Code may depend on the rank, and one process would be rank 0.
        return Report(share(tuple(findings))[0])


def _check_arguments(function: Any, reference: Any, **tolerances: Any) -> None:
    if not callable(function):
        raise TypeError(f"check needs a function or a module, not {type(function).__name__}.")
    if reference is not None and not callable(reference):
        raise TypeError(
            f"reference must be a function or a module, not {type(reference).__name__}. "
            "To compare with a value, pass reference=lambda *inputs: value."
        )
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, Real) and float(value) >= 0):
            raise ValueError(f"{name} must be a number that is not negative, not {value!r}.")


def _trust_findings(run: ParallelRun) -> Iterator[Finding]:
    digests: dict[Any, dict[int, int]] = {}
    for rank, trusted in enumerate(share(tuple(run.trusted.items()))):
        for key, digest in trusted:
            digests.setdefault(key, {})[rank] = digest
    for (name, _), by_rank in digests.items():
        if len(set(by_rank.values())) > 1:
            problem = f"global_mode reads it as B, but it differs among {name_ranks(by_rank)}"
            yield Finding(name, math.nan, False, problem)


def _output_findings(judge: Judge, parallel: Outcome, plain: Outcome) -> Iterator[Finding]:
    for name, output in parallel.outputs.items():
        copies = copies_of(output)
        if name in plain.outputs:
            yield judge.compare(name, copies, plain.outputs[name])
        else:
            yield Finding(name, math.nan, False, "the plain run does not return it")
    for name in plain.outputs:
        if name not in parallel.outputs:
            yield Finding(name, math.nan, False, "only the plain run returns it")


def _source_findings(
    judge: Judge, sources: Sources, reference: Sources | None, run: ParallelRun, plain: Outcome
) -> Iterator[Finding]:
    """Every rank must take the same path through this, so only what all of them know decides."""
    largest = largest_of((plain.gradients or {}).values())
    for source in sources:
        is_global = isinstance(source.tensor, GlobalTensor)
        before, after = copies_of(source.tensor), copies_of(source.twin)
        gradient = run.gradients.get(id(source.tensor))
        received = sum_of(source.tensor, gradient, before) if source.tensor.requires_grad else None
        # What follows does not communicate.
        other = _counterpart(source, reference, plain)
        if other is None and not source.is_named:
            continue  # the parallel run made it, out of sight
        start = judge.compare(source.name, before, None)
        if not start.ok and (is_global or (source.is_input and reference is None)):
            yield start if is_global else start._replace(remark=_LOCAL_INPUT)
        is_comparable = other is not None and (is_global or start.ok)
        if other is not None and is_comparable:
            final = plain.finals[id(other.tensor)]
            if plain.was_written(other) or _digests(after) != _digests(before):
                yield judge.compare(f"{source.name} afterwards", after, final)
        if plain.gradients is None or not source.tensor.requires_grad:
            continue
        name = f"{source.name}.grad"
        if other is not None and is_comparable and other.tensor.requires_grad:
            expected = plain.gradients.get(id(other.tensor))
            if received is not None or expected is not None:
                yield judge.compare_gradient(name, received, expected, largest)
        elif received is not None:
            remark = "not compared: the plain run has no such tensor"
            found = judge.compare(name, received, None)
            yield found._replace(error=math.nan, remark=remark) if found.ok else found


def _digests(copies: Copies) -> list[int]:
    return [fingerprint.of_data(copy) for copy in copies.values()]


def _counterpart(source: Source, reference: Sources | None, plain: Outcome) -> Source | None:
    """Return the source that plays this one's part in the plain run."""
    if source.is_input or id(source.tensor) in plain.used:
        return source
    if reference is None:
        return source if source.is_named else None
    return reference.like(source)


_LOCAL_INPUT = "local and not the same on every rank, so it has no whole value; pass a global one"
