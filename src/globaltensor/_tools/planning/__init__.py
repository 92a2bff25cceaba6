"""Where should it go: the user marks a few values, and the planner places the rest."""

import sys
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._nn.trees import held_tensors, leaves, map_tensors, named_tensors
from globaltensor._state import fingerprints
from globaltensor._tensor.tensor import to_global
from globaltensor._tools.plain import layout_of, moved
from globaltensor._tools.planning.capture import Capture, existing
from globaltensor._tools.planning.graph import Node, Pin
from globaltensor._tools.planning.marks import check_is_placement, on_placement
from globaltensor._tools.planning.planned import Plan, Solution, unwrapped
from globaltensor._tools.planning.stages import failed_stages
from globaltensor._torch_private import mark_as_parameter
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent
from globaltensor._world.rank_state import generators_kept

__all__ = ["on_placement", "plan"]

Pins = Placement | Sequence[Placement | None] | None


@public("globaltensor.plan")
def plan(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[Any],
    *,
    default: Placement,
    inputs: Pins = None,
    result: Pins = None,
) -> Plan:
    """Place a module's parameters and operators from the marks in its ``forward``."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"plan needs a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(example_inputs, torch.Tensor | list | tuple):
        raise TypeError(
            "example_inputs must be a tensor, or a tuple of the module's arguments, "
            f"not {type(example_inputs).__name__}."
        )
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    module = unwrapped(module)
    solution = _agreed(lambda: _solve(module, args, default, inputs, result))

    def place(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in solution.placements:
            return tensor.detach().clone()
        layout = moved(layout_of(tensor), solution.placements[name])
        with torch.no_grad():
            placed = to_global(tensor.detach(), layout.placement, layout.sbp, copy=True, label=name)
        if isinstance(tensor, torch.nn.Parameter):
            mark_as_parameter(placed.requires_grad_(tensor.requires_grad))
        return placed

    planned, caller = Plan(_copy_with(module, place), module, solution), sys._getframe(1)
    for text in solution.warnings:
        # `warn` would tell only the first of the simulated ranks, as they share its registry.
        where = caller.f_code.co_filename, caller.f_lineno, caller.f_globals.get("__name__", "")
        warnings.warn_explicit(text, RuntimeWarning, *where)
    return planned


def _solve(
    module: torch.nn.Module, args: tuple[Any, ...], default: Placement, inputs: Pins, result: Pins
) -> Solution:
    check_is_placement("default", default)
    tensors = [x for _, x in (*held_tensors(module), *leaves(args, "")) if torch.is_tensor(x)]
    capture = Capture("meta" if any(x.is_meta for x in tensors) else "cpu", existing(default))
    owned = dict([*module.named_parameters(), *module.named_buffers()])
    input_pins = _pins("inputs", inputs, args)
    given: dict[str, Node] = {}

    def own(name: str, tensor: torch.Tensor) -> torch.Tensor:
        whole = capture.whole(tensor)
        if name in owned:
            given[name], capture.names[id(whole)] = capture.give(whole, name), name
        return whole

    def enter(tensor: torch.Tensor, path: str) -> torch.Tensor:
        whole = capture.whole(tensor)
        given[path] = capture.give(whole, path, input_pins.get(path))
        return whole

    with generators_kept():
        capture.sites.add_root(whole_module := _copy_with(module, own))
        output = capture.run(whole_module, *map_tensors(enter, args, "inputs"))
    result_pins = _pins("result", result, output)
    for path, leaf in leaves(output, "result"):
        if isinstance(leaf, torch.Tensor):
            capture.take(leaf, path, result_pins.get(path))

    placed = capture.graph.solve(default)
    places = {call_id: placed[node] for call_id, node in capture.calls.items()}
    for call_id, exit in capture.marks.items():
        # With one destination the mark itself copies, so that even code we cannot see finds it.
        if len(targets := {placed[node] for node in exit.consumers}) == 1:
            places[call_id] = targets.pop()
    homes = {id(tensor): placed[given[name]] for name, tensor in owned.items()}
    return Solution(
        default,
        {name: homes[id(tensor)] for name, tensor in named_tensors(module)},
        capture.graph.copies(placed),
        {path: placed[node] for path, node in given.items() if path not in owned},
        {path: pin.placement for path, pin in result_pins.items()},
        places,
        tuple(failed_stages(capture.graph, capture.marks.values(), placed, default)),
    )


def _pins(name: str, pins: Pins, tree: Any) -> dict[str, Pin]:
    """Return the pin of each tensor in ``tree`` that has one, by path."""
    parts = [(name, tree, pins)]
    if isinstance(pins, list | tuple):
        if not isinstance(tree, list | tuple) or len(tree) != len(pins):
            count = len(tree) if isinstance(tree, list | tuple) else "one that is no tuple"
            raise ValueError(
                f"{name} must be one placement, or a list with a placement or None for each "
                f"value, but it has {len(pins)} entries and the module has {count}."
            )
        parts = [(f"{name}[{at}]", tree[at], pin) for at, pin in enumerate(pins)]
    found = {}
    for prefix, part, placement in parts:
        if placement is not None:
            check_is_placement(prefix, placement)
            pin = Pin(existing(placement), f"the argument {prefix} of plan")
            found.update({path: pin for path, x in leaves(part, prefix) if torch.is_tensor(x)})
    return found


def _copy_with(
    module: torch.nn.Module, change: Callable[[str, torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """Return a deep copy with other tensors. What was tied stays so."""
    memo: dict[int, Any] = {}
    for name, tensor in held_tensors(module):
        if id(tensor) not in memo:
            memo[id(tensor)] = change(name, tensor)
    return deepcopy(module, memo)


def _agreed(solve: Callable[[], Solution]) -> Solution:
    """Return the solution if all ranks found the same. Otherwise all of them raise."""
    world, error = current_world(), None
    try:
        solution = solve()
        # Paths of files may differ from one machine to the next.
        places = [*solution.placements.items(), *solution.inputs.items(), *solution.places.values()]
        fingerprint = fingerprints.of_text(f"{places} {solution.results}")
        note = f"{len(solution.places)} calls, {len(solution.copies)} copies"
        note += f", checksum {fingerprint:08x}"
    except Exception as caught:
        error, note = caught, f"{type(caught).__name__}: {caught}"
    notes = world.share(Intent("plan"), note)
    if len(set(notes)) > 1:
        rule = "plan needs forward to take the same path, with the same marks, on every rank."
        way_out = "Give every rank the same module, example inputs and arguments."
        raise ValueError(per_rank(rule, dict(enumerate(notes)), way_out)) from error
    if error is not None:
        raise error
    return solution
