"""Every simulated rank may define the same operator, though torch's dispatcher knows it once.

The first rank's definition stands, and a call runs the kernels of the rank that makes it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.library import Library, fallthrough_kernel

from globaltensor._torch_private import (
    CustomOperator,
    custom_operator_variables,
    redefine_custom_operator,
)
from globaltensor._world.baton import Rank, calling_rank_or_none, rank_of_thread
from globaltensor._world.current import innermost_import
from globaltensor._world.patching import Patches


@dataclass
class _Definition:
    schema: str
    # Torch's objects. Each takes what it has defined with it when it is freed.
    makers: dict[int, Any] = field(default_factory=dict)


@dataclass
class _CustomOperator:
    schema: str
    first: Any
    variables: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass
class _Kernel:
    library: Library
    functions: dict[int, Callable[..., Any]]


class _Definitions:
    def __init__(self) -> None:
        self.custom: dict[str, _CustomOperator] = {}
        self.of_libraries: dict[str, _Definition] = {}
        self.kernels: dict[tuple[str, str, str], _Kernel] = {}
        self.in_place: int | None = None


def apply(patches: Patches) -> None:
    patches.wrap(CustomOperator, "__init__", _define_custom)
    patches.wrap(Library, "__init__", _make_library)
    patches.wrap(Library, "define", _define)
    patches.wrap(Library, "impl", _implement)


def resume(rank: Rank) -> None:
    """Put this rank's functions into the custom operators."""
    definitions = rank.simulation.shared(_Definitions)
    for each in definitions.custom.values():
        if definitions.in_place in each.variables:
            each.variables[definitions.in_place] = custom_operator_variables(each.first)
        vars(each.first).update(each.variables.get(rank.rank, {}))
    definitions.in_place = rank.rank


def _defining_rank() -> Rank | None:
    """Return None for what is defined once: by an imported module, or by a custom operator."""
    if (rank := rank_of_thread()) is None or innermost_import():
        return None
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("globaltensor._world", "torch.library")):
        frame = frame.f_back
    return None if frame.f_globals.get("__name__") == CustomOperator.__module__ else rank


def _check_alike(name: str, known: str, schema: str, rank: Rank) -> None:
    if known != schema:
        raise RuntimeError(
            f"Rank {rank.rank} defines {name} as {schema}, but it is {known} on another "
            "rank, and simulated ranks share torch's operators. Use --backend processes."
        )


def _define_custom(
    define: Any, op: Any, namespace: str, name: str, schema: str, fn: Any, *args: Any, **kwargs: Any
) -> None:
    if (rank := rank_of_thread()) is None or innermost_import():
        define(op, namespace, name, schema, fn, *args, **kwargs)
        return
    custom, full_name = rank.simulation.shared(_Definitions).custom, f"{namespace}::{name}"
    known = custom.get(full_name)
    if known and (known.schema == schema or known.variables.keys() != {rank.rank}):
        _check_alike(full_name, known.schema, schema, rank)
        op.__dict__ = vars(known.first)
        vars(op).update(custom_operator_variables(op))
        redefine_custom_operator(op, fn)
    else:
        define(op, namespace, name, schema, fn, *args, **kwargs)
        known = custom[full_name] = _CustomOperator(schema, op)
    known.variables[rank.rank] = {}


def _is_repeated(rank: Rank, name: str, schema: str, library: Library) -> bool:
    """Note a definition, and return whether another rank has made it, and this one has not."""
    known = rank.simulation.shared(_Definitions).of_libraries.setdefault(name, _Definition(schema))
    if is_repeated := bool(known.makers) and rank.rank not in known.makers:
        _check_alike(name, known.schema, schema, rank)
    known.makers[rank.rank] = library
    return is_repeated


def _make_library(make: Any, library: Library, ns: str, kind: str, dispatch_key: str = "") -> None:
    if kind == "DEF" and (rank := _defining_rank()) and _is_repeated(rank, ns, "", library):
        kind = "FRAGMENT"
    make(library, ns, kind, dispatch_key)


def _define(define: Any, library: Library, schema: str, *args: Any, **kwargs: Any) -> Any:
    name = schema.partition("(")[0]
    if (rank := _defining_rank()) and _is_repeated(rank, f"{library.ns}::{name}", schema, library):
        return name.partition(".")[0]
    return define(library, schema, *args, **kwargs)


def _implement(
    implement: Any, library: Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> None:
    if not callable(fn) or fn is fallthrough_kernel or (rank := _defining_rank()) is None:
        implement(library, op_name, fn, dispatch_key, **options)
        return
    name = op_name if isinstance(op_name, str) else op_name.name()
    key = library.ns, name.rpartition("::")[2], dispatch_key or library.dispatch_key
    kernels = rank.simulation.shared(_Definitions).kernels
    known = kernels.get(key)
    if known is None or rank.rank in known.functions:
        functions = known.functions if known else {}
        implement(library, op_name, _by_rank(functions, fn), dispatch_key, **options)
        known = kernels[key] = _Kernel(library, functions)
    known.functions[rank.rank] = fn


def _by_rank(kernels: dict[int, Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        rank = calling_rank_or_none()
        return (kernels.get(rank.rank, otherwise) if rank else otherwise)(*args, **kwargs)

    return kernel
