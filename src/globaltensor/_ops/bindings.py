"""The function that runs an operator on pieces.

Torch's own functions, such as ``torch.add``, reach a kernel in half the time that the operator
object takes. They choose an overload by themselves, though, so each is first asked which.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from globaltensor._torch_private import BINDINGS, DispatchMode, Operator, schema
from globaltensor._values.arguments import by_name, operands, substitute


def binding_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Return a function that makes exactly this call of ``op``, or else ``op`` itself."""
    for namespace in BINDINGS if op.namespace == "aten" else ():
        if callable(function := getattr(namespace, schema(op).name, None)):
            with warnings.catch_warnings(action="ignore"), suppress(Exception), _Probe() as probe:
                function(*args, **kwargs)
            if probe.call == _identity(op, args, kwargs):
                return function  # type: ignore[no-any-return]
    return op


def _identity(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op, by_name(op, *substitute(args, kwargs, map(id, operands(args, kwargs))))


class _Probe(DispatchMode):
    """Notes the first operator that is called, and stops there."""

    call = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call = _identity(op, args, kwargs or {})
        raise InterruptedError
