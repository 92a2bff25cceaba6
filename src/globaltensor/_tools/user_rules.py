"""``register_rule``: a rule for any operator, from outside the package."""

from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._ops.dispatch import add_rule
from globaltensor._ops.prediction import UNKNOWN, predicted
from globaltensor._ops.random import may_draw
from globaltensor._ops.registry import handler_for
from globaltensor._rules.call import Call, example_call
from globaltensor._rules.checking import CheckedRule, as_meta
from globaltensor._rules.rule import split_example
from globaltensor._state.wrapper import Wrapper
from globaltensor._tools.signatures import operators_named
from globaltensor._torch_private import DispatchMode, Operator, schema, without_torch_function
from globaltensor._values.arguments import by_name, operands


@public("globaltensor.register_rule")
def register_rule(op: Any, equation: str, *, linear: str = "", example: tuple[Any, ...]) -> None:
    """Tell under which layouts an operator works piece by piece, and check that on an example."""
    if not isinstance(equation, str) or not isinstance(linear, str):
        raise TypeError(
            "The equation and linear of a rule are text, as in "
            'register_rule(op, "mk,kn->mn", linear="self", example=...).'
        )
    if not isinstance(example, tuple | list) or not operands(*split_example(example)):
        raise TypeError("example must be a tuple of the operator's arguments, such as (x, 1).")
    args, kwargs = split_example(example)
    if any(isinstance(x, Wrapper) for x in operands(args, kwargs)):
        raise TypeError("The example of a rule needs local tensors, such as torch.randn(4, 6).")
    with without_torch_function(), torch.no_grad():
        call = _call_of(op, args, kwargs)
        add_rule(CheckedRule(call, equation, linear))


def _call_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """Return the example as a call of the overload that takes it."""
    name, ops = operators_named(op, "register_rule")
    ops = [op] if isinstance(op, Operator) else ops
    if not ops:
        raise TypeError(
            f"{name} is a Python function, and not an operator. Run it with local_map, or make it "
            "an operator with torch.library.custom_op."
        )
    meta_args, meta_kwargs = as_meta(args, kwargs)
    try:
        overload = example_call(ops, *meta_args, **meta_kwargs).op
    except ValueError as error:
        raise ValueError(
            f"{error}\nA rule needs the shapes of the results without their data. For an operator "
            "of your own, give it a register_fake."
        ) from None
    with _Dispatched(overload) as dispatched:
        overload(*meta_args, **meta_kwargs)
    overload = dispatched.op
    if reason := _why_no_rule_applies(overload, by_name(overload, meta_args, meta_kwargs)):
        raise ValueError(f"{name} cannot have a rule: {reason}.")
    result = predicted(overload, meta_args, meta_kwargs, "cpu")
    if result is UNKNOWN:
        raise ValueError(f"{name} cannot have a rule: shapes alone do not tell its results.")
    return Call(overload, args, kwargs, result)


class _Dispatched(DispatchMode):
    """Finds the object by which torch dispatches an operator. One defined twice has several."""

    def __init__(self, op: Operator) -> None:
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.name() == self.op.name():
            self.op = op
        return op(*args, **(kwargs or {}))


def _why_no_rule_applies(op: Operator, arguments: dict[str, Any]) -> str:
    if handler_for(op, arguments) is not None:
        return "it is made of other operators, or works on memory. record() shows what it runs"
    if may_draw(op):
        return "it draws random numbers, which every rank does for the whole tensor"
    return "" if schema(op).returns_tensors else "it returns something other than tensors"
