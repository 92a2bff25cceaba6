"""What is known about each operator: its handlers and its rules.

A call goes to the first handler that wants it, or else runs by the first rule that covers it. With
neither, it falls back to whole tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from globaltensor._rules.rule import POINTWISE, Rule, Target
from globaltensor._rules.tables import RULES
from globaltensor._torch_private import Operator, schema
from globaltensor._values.layout import Layout

Function = TypeVar("Function", bound=Callable[..., Any])
# An operator, all overloads of a name, or a test that picks out a family of operators.
Selector = Target | Callable[[Operator], bool]
# Given a call's arguments by name. It may look at their shapes, dtypes, layouts and constants.
Condition = Callable[[dict[str, Any]], Any]


class Handler(NamedTuple):
    """A function that serves a call in place of a kernel on pieces."""

    function: Callable[..., Any]
    when: Condition | None
    is_restatement: bool
    # Given the first operand's layout, returns that in which the operands are read.
    reads_as: Callable[[Layout], Layout] | None = None


class Entry(NamedTuple):
    handlers: tuple[Handler, ...]
    rules: tuple[Rule, ...]
    is_pointwise: bool


_declared: dict[Selector, list[Handler | Rule]] = defaultdict(list)
_families: list[Callable[[Operator], bool]] = []


def restates(*ops: Selector, when: Condition | None = None) -> Callable[[Function], Function]:
    """Declare ``function(op, *args)`` to compute these operators by calling others."""
    return lambda function: _declare(ops, Handler(function, when, True), function)


def memory_operator(
    *ops: Selector,
    when: Condition | None = None,
    reads_as: Callable[[Layout], Layout] | None = None,
) -> Callable[[Function], Function]:
    """Declare ``function(op, fingerprint, *args)`` to work on the operands' states itself."""
    return lambda function: _declare(ops, Handler(function, when, False, reads_as), function)


def _declare(ops: tuple[Selector, ...], handler: Handler, function: Function) -> Function:
    for selector in ops:
        if not isinstance(selector, Target) and selector not in _families:
            _families.append(selector)
        _declared[selector].append(handler)
    return function


def add_rule(rule: Rule) -> None:
    """Put a rule before the earlier ones for its operators. It replaces one that says the same."""

    def claim(each: Handler | Rule) -> Hashable:
        return (each.equation, each.linear) if isinstance(each, Rule) else None

    for op in rule.ops:
        _declared[op] = [rule, *(each for each in _declared[op] if claim(each) != claim(rule))]
    entry_of.cache_clear()


@cache
def entry_of(op: Operator) -> Entry:
    selectors = [op, op.overloadpacket, *(family for family in _families if family(op))]
    declared = [each for selector in selectors for each in _declared.get(selector, ())]
    handlers, rules = tuple(x for x in declared if isinstance(x, Handler)), _rules_of(op)
    return Entry(handlers, rules, bool(rules) and all(rule.is_pointwise for rule in rules))


def handler_for(op: Operator, arguments: dict[str, Any]) -> Handler | None:
    """Return the first handler that wants a call, given its arguments by name."""
    return next((x for x in entry_of(op).handlers if not x.when or x.when(arguments)), None)


def _rules_of(op: Operator) -> tuple[Rule, ...]:
    """In-place forms follow the plain one. So do foreach forms, if that is pointwise."""
    declared = schema(op)
    if not declared.returns_tensors or op.namespace != "aten":
        return _declared_rules(op)
    name = declared.name if declared.name.endswith("__") else declared.name.removesuffix("_")
    if name.startswith("_foreach_"):
        return (POINTWISE,) if _is_pointwise(name.removeprefix("_foreach_")) else ()
    plain = getattr(torch.ops.aten, name, None)
    writes_out = any(argument.is_written for argument in declared.arguments[1:])
    related = () if writes_out else (getattr(plain, declared.overload, None), plain)
    found = _declared_rules(op, *related)
    return (*found, POINTWISE) if _is_pointwise(name, declared.overload) else found


def _declared_rules(*ops: Any) -> tuple[Rule, ...]:
    declared = (each for op in dict.fromkeys(ops) for each in _declared.get(op, ()))
    return tuple(each for each in declared if isinstance(each, Rule))


def _is_pointwise(name: str, overload: str | None = None) -> bool:
    if (packet := getattr(torch.ops.aten, name, None)) is None or (name, overload) == ("max", None):
        return False
    candidates = [other for other in packet.overloads() if overload in (None, other)]
    is_tagged = any(torch.Tag.pointwise in getattr(packet, other).tags for other in candidates)
    return is_tagged or any(rule.is_pointwise for rule in _declared_rules(packet))


for _rule in RULES:
    add_rule(_rule)
