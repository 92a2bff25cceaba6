"""The operators' rules as tables, for ``signatures`` and for the reference."""

from contextlib import suppress
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._rules.matmul import matmul
from globaltensor._rules.rule import Call, Rule, all_broadcast
from globaltensor._rules.table import RULES, X, like, rule_for
from globaltensor._tensor.decompositions import DECOMPOSITIONS
from globaltensor._tensor.random import may_draw
from globaltensor._torch_private import Operator, is_composite, is_dispatched, schema

# The operator that does the work of a well-known function.
_WORKERS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution"),
    **dict.fromkeys(("reshape", "flatten"), "view"),
    **dict.fromkeys(("cross_entropy", "nll_loss"), "nll_loss_forward"),
    "adaptive_avg_pool2d": "_adaptive_avg_pool2d",
    "chunk": "split",
    "layer_norm": "native_layer_norm",
    "log_softmax": "_log_softmax",
    "max_pool2d": "max_pool2d_with_indices",
    "scaled_dot_product_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "softmax": "_softmax",
    "to": "_to_copy",
}


@public("globaltensor.signatures")
def signatures(op: Any) -> None:
    """Print the layouts under which an operator needs no communication."""
    name = op if isinstance(op, str) else getattr(op, "__name__", None)
    if not isinstance(name, str):
        raise TypeError(f"signatures needs an operator or its name, such as torch.mm, not {op!r}.")
    name = name.strip("_") if name.startswith("__") else name
    name = _WORKERS.get(name, name)
    base = name.partition(".")[0].removesuffix("_")
    keys = [key for key in RULES if key.partition(".")[0] == base]
    keys = [name] if name in keys else keys
    print("\n".join(map(table, keys)) if keys else _undeclared(base, isinstance(op, str)))


def example_call(key: str) -> Call:
    """Return the call with which the rule under ``key`` is declared."""
    name, _, overload = key.partition(".")
    example = RULES[key].example
    for op in [matmul] if name == "matmul" else _overloads(name):
        if overload in ("", schema(op).overload) and rule_for(op) is RULES[key]:
            with suppress(RuntimeError, TypeError):  # the example is for another overload
                return Call(op, example, {}, op(*example))
    raise AssertionError(f"the example of {key} fits no overload")


def table(key: str) -> str:
    return _table(RULES[key], example_call(key))


def _table(rule: Rule, call: Call) -> str:
    declared = schema(call.op)
    given = zip(declared.arguments, rule.example or [X] * len(call.inputs), strict=False)
    arguments = ", ".join(f"{argument.name}={_in_short(value)}" for argument, value in given)
    lines = [f"{declared.name}({arguments})"]
    for signature in (*rule.signatures(call), all_broadcast(call)):
        note = f"  (if the number of pieces divides {signature.granule})"
        lines.append(f"  {signature}{note if signature.granule else ''}")
    return "\n".join(lines)


def _in_short(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"<{'x'.join(map(str, value.shape)) or 'scalar'}>"
    return f"[{', '.join(map(_in_short, value))}]" if isinstance(value, list) else repr(value)


def _overloads(name: str) -> list[Operator]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    found = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return [
        op
        for op in found
        if is_dispatched(op) and any(x.takes_tensors for x in schema(op).arguments)
    ]


def _undeclared(name: str, was_spelled: bool) -> str:
    if name == "linear":  # a product whose second factor is transposed
        args: tuple[Any, ...] = like(3, 4, 6), like(5, 6), "bmk,nk->bmn"
        rows = _table(RULES["matmul"], Call(matmul, args, {}, matmul(*args))).partition("\n")[2]
        return f"linear(input={_in_short(args[0])}, weight={_in_short(args[1])})\n{rows}"
    overloads = _overloads(name)
    if not overloads and was_spelled:
        raise ValueError(f"Torch has no operator named {name!r}. Pass one such as torch.mm.")
    for op in overloads:
        if (rule := rule_for(op)) is not None:
            args = tuple(X if each.takes_tensors else 1 for each in schema(op).arguments)
            return _table(rule, Call(op, args, {}, [X] * 2 if name == "frexp" else X))
    is_restated = any(key.partition(".")[0] == name for key in DECOMPOSITIONS)
    if is_restated or not overloads or any(map(is_composite, overloads)):
        return f"{name} is made of other operators. To see which, run it inside record()."
    if any(map(may_draw, overloads)):
        return f"{name} is random: every rank draws the whole result, and keeps its piece."
    return f"{name} has no rule: its inputs are gathered to B, and its results are B."


def setup(app: Any) -> dict[str, Any]:
    """Give Sphinx the directive ``signature-tables``, which shows the table of every rule."""
    from docutils import nodes  # type: ignore[import-untyped, unused-ignore]
    from sphinx.util.docutils import SphinxDirective

    class SignatureTables(SphinxDirective):
        def run(self) -> list[nodes.Node]:
            tables = [table(key) for key in sorted(RULES, key=lambda key: key.lstrip("_"))]
            return [nodes.literal_block(text, text, language="text") for text in tables]

    app.add_directive("signature-tables", SignatureTables)
    return {"parallel_read_safe": True}
