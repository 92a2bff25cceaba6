"""Is it still right: a parallel run against a plain one on the whole values."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from globaltensor._naming import public
from globaltensor._tools.checking.comparison import Comparison
from globaltensor._tools.checking.copies import CAUSE, same_on_all_ranks, share
from globaltensor._tools.checking.report import Judge, Report
from globaltensor._tools.checking.runs import ParallelRun, run_plain
from globaltensor._tools.checking.sources import Sources
from globaltensor._tools.plain import whole_copy
from globaltensor._torch_private import without_torch_function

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
    run.complete(fn_or_module, inputs)
    with without_torch_function():
        everything = [*sources, *others]
        same_on_all_ranks("use the same tensors", [source.description for source in everything])
        wholes = {id(x.tensor): whole_copy(x.tensor, "cpu", CAUSE) for x in everything}
    function = fn_or_module if reference is None else reference
    plain = run_plain(function, inputs, [sources, others], wholes, run)
    with without_torch_function():
        comparison = Comparison(
            Judge(rtol, atol), run, plain, None if reference is None else others
        )
        findings = tuple(comparison.findings(sources))
        # Code may depend on the rank, and one process would be rank 0.
        return Report(share(findings)[0])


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
