"""Runs a backward pass, and sees to it that the gradient of a global tensor is global.

Torch's own formulas keep it so. The user's code need not: hooks and custom Functions are watched.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import redispatch_function

from globaltensor._state.wrapper import Wrapper
from globaltensor._tensor.accumulation import accumulating
from globaltensor._tensor.adoption import as_global, as_gradient
from globaltensor._tensor.conversions import keep_layout_of_gradient
from globaltensor._torch_private import (
    accumulated_leaf,
    is_transformed,
    without_subclass_functions,
    without_torch_function,
    wrap_backward,
)
from globaltensor._values.arguments import tensors_in
from globaltensor._values.placement import Placement

BACKWARD_FUNCTIONS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# The attribute by which a gathered weight knows its parameter, to which hooks belong.
STANDS_FOR = "_globaltensor_stands_for"
Gradients = Sequence[Any]
_FUNCTION_NODE = torch.autograd.function.BackwardCFunction


def backward(cls: type[Wrapper], func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    """Leave ``__torch_function__`` on, as backward runs hooks and checkpointed layers."""
    outputs = tensors_in([args[0]])
    seeds = [kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")]
    given = next((x if isinstance(x, list | tuple) else [x] for x in seeds if x is not None), [])
    for output, seed in zip(outputs, given, strict=False):
        if seed is not None and isinstance(seed, Wrapper) != isinstance(output, Wrapper):
            raise RuntimeError(
                "The gradient of a global tensor must be global, and that of a local one local. "
                "Convert it with to_global or to_local."
            )
    with without_subclass_functions():
        for output in outputs:
            if isinstance(output, Wrapper) and output.requires_grad:
                keep_layout_of_gradient(output)
        nodes = list(graph_nodes([output.grad_fn for output in outputs], lambda node: True))
        for node in nodes:
            if isinstance(node, _FUNCTION_NODE) and not _WATCHED.intersection(vars(node)):
                _watch(cls, node)
    # On a GPU, torch would run backward on a thread of its own, and not as this rank.
    with (
        torch.autograd.set_multithreading_enabled(False),
        accumulating([] if func is torch.autograd.grad else nodes),
    ):
        result = redispatch_function(func, types, args, kwargs)
    if func is not torch.autograd.grad:
        return result
    with without_subclass_functions():
        return tuple(
            as_gradient(cls, grad, x._state.spec.layout.placement)
            if isinstance(x, Wrapper) and grad is not None and not is_transformed(grad)
            else grad
            for x, grad in zip(args[1], result, strict=True)
        )


def register_hook(tensor: Wrapper, hook: Callable[[Any], Any]) -> Any:
    @wraps(hook)
    def checked(grad: Any) -> Any:
        changed = hook(grad)
        if not isinstance(grad, Wrapper) or not isinstance(changed, torch.Tensor):
            return changed
        with without_torch_function():
            return as_gradient(type(grad), changed, grad._state.spec.layout.placement)

    tensor = vars(tensor).get(STANDS_FOR, tensor)
    _ = tensor.grad_fn  # torch crashes if it takes a view anew in the middle of registering
    return torch.Tensor.register_hook(tensor, checked)


# The package's own Functions need no watching. They say where their result lies, if it is global.
_WATCHED = {"result_placement", "is_watched"}


def _watch(cls: type[Wrapper], node: Any) -> None:
    """Nothing that the node holds may refer to it, or only the garbage collector would free it."""
    sources = [source for source, _ in node.next_functions]
    is_missing: list[bool] = []

    def note_missing(grads: Gradients) -> None:
        is_missing[:] = [grad is None for grad in grads]

    node.is_watched = True
    node.register_prehook(note_missing)
    wrap_backward(node, partial(_with_global_zeros, cls, sources, is_missing))
    # This comes after a module's backward hooks, which torch has put on such a node.
    node.register_hook(partial(_checked_results, cls, sources))


def _with_global_zeros(
    cls: type[Wrapper], sources: list[Any], is_missing: list[bool], grads: Gradients
) -> Gradients:
    """Torch fills in plain zeros for an unused result. They lie where the other gradients do."""
    if not any(is_missing):
        return grads
    if all(is_missing):
        placement = _placement_of(sources)
    else:
        ours = (grad._state.spec.layout.placement for grad in grads if isinstance(grad, Wrapper))
        placement = next(ours, None)
    with without_torch_function():
        return [
            as_global(cls, grad, placement) if placement and missing and grad is not None else grad
            for grad, missing in zip(grads, is_missing, strict=True)
        ]


def _checked_results(
    cls: type[Wrapper], sources: list[Any], results: Gradients, grads: Gradients
) -> Gradients:
    def checked(result: Any, source: Any) -> Any:
        if result is None or isinstance(result, Wrapper):
            return result
        placement = _placement_of([source])
        return result if placement is None else as_gradient(cls, result, placement)

    with without_torch_function():
        return tuple(map(checked, results, sources))


def _placement_of(sources: list[Any]) -> Placement | None:
    """Return where the results of these nodes lie, or None if they are local or nothing tells.

    Torch's own nodes never mix the two kinds, so the first leaf or conversion below them decides.
    """
    for node in graph_nodes(sources, lambda node: not isinstance(node, _FUNCTION_NODE)):
        if (leaf := accumulated_leaf(node)) is not None:
            return leaf._state.spec.layout.placement if isinstance(leaf, Wrapper) else None
        if hasattr(node, "result_placement"):
            return node.result_placement  # type: ignore[no-any-return]
    return None


def graph_nodes(roots: list[Any], looks_below: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield each autograd node once, from the roots down."""
    seen, waiting = {None}, list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if looks_below(node):
                waiting += [source for source, _ in node.next_functions]
