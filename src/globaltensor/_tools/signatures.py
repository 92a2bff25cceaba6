"""The operators' rules as tables, for ``signatures`` and for the reference."""

from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._ops.deciding import makes_tensor_on_device
from globaltensor._ops.random import may_draw
from globaltensor._ops.registry import entry_of
from globaltensor._rules.call import Call, like
from globaltensor._rules.notation import all_broadcast
from globaltensor._rules.rule import Rule
from globaltensor._torch_private import CustomOperator, Operator, Packet, overloads, schema

_SPATIAL = "1d", "2d", "3d"
# The operators that do the work of a function, where torch gives them other names.
WORKERS: dict[str, tuple[str, ...]] = {
    **{f"conv{n}": ("convolution",) for n in _SPATIAL},
    **{f"adaptive_avg_pool{n}": (f"_adaptive_avg_pool{n}",) for n in _SPATIAL[1:]},
    **{f"max_pool{n}": (f"max_pool{n}_with_indices",) for n in _SPATIAL[1:]},
    **dict.fromkeys(("reshape", "flatten"), ("view",)),
    "bernoulli_": ("bernoulli_",),  # its rule is not that of the plain form
    "chunk": ("split",),
    "conj": ("_conj",),
    "cross_entropy": ("_log_softmax", "nll_loss_forward"),
    "dropout": ("native_dropout",),
    "grid_sample": ("grid_sampler_2d",),
    "group_norm": ("native_group_norm",),
    "grouped_mm": ("globaltensor::grouped_mm",),
    "interpolate": (
        *(f"upsample_nearest{n}" for n in _SPATIAL),
        *(f"upsample_{way}" for way in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    ),
    "layer_norm": ("native_layer_norm",),
    "log_softmax": ("_log_softmax",),
    "matmul": ("globaltensor::matmul",),
    "nll_loss": ("nll_loss_forward",),
    "pad": (
        "constant_pad_nd",
        *(f"{way}_pad{n}" for way in ("reflection", "replication") for n in _SPATIAL),
    ),
    "prelu": ("_prelu_kernel",),
    "scaled_dot_product_attention": ("_scaled_dot_product_flash_attention_for_cpu",),
    "softmax": ("_softmax",),
    "to": ("_to_copy",),
}


@public("globaltensor.signatures")
def signatures(op: Any) -> None:
    """Print the layouts under which an operator needs no communication."""
    print(signatures_as_text(op))


def signatures_as_text(op: Any) -> str:
    name, ops = operators_named(op, "signatures")
    workers = () if _are_foreign(ops) else WORKERS.get(name) or _plain_form(name)
    found = [operators_named(worker, "signatures") for worker in workers] or [(name, ops)]
    return "\n".join(_text_of(*each) for each in found)


def _plain_form(name: str) -> tuple[str, ...]:
    """An in-place operator follows the plain one."""
    plain = name.removesuffix("_")
    return (plain,) if plain != name and hasattr(torch.ops.aten, plain) else ()


def _text_of(name: str, ops: list[Operator]) -> str:
    in_order = sorted(ops, key=lambda op: schema(op).overload != "default")
    rules = dict.fromkeys(rule for each in in_order for rule in entry_of(each).rules)
    tables = [table for rule in rules for table in _tables(rule, ops)]
    return "\n".join(tables) or _without_example(name, ops)


def _are_foreign(ops: list[Operator]) -> bool:
    return bool(ops) and ops[0].namespace != "aten"


def operators_named(op: Any, action: str) -> tuple[str, list[Operator]]:
    """Return the name of what a user calls an operator, and the overloads that it may mean."""
    if isinstance(op, Operator | Packet | CustomOperator):
        ops = overloads(op)
        if _are_foreign(ops):
            return schema(ops[0]).name, ops
    name = op if isinstance(op, str) else getattr(op, "__name__", None)
    if not isinstance(name, str):
        raise TypeError(f"{action} needs an operator or its name, such as torch.mm, not {op!r}.")
    namespace, _, name = name.rpartition("::")
    name, _, overload = (name.strip("_") if name.startswith("__") else name).partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
    ops = overloads(packet) if isinstance(packet, Packet) else []
    ops = [each for each in ops if any(x.takes_tensors for x in schema(each).arguments)]
    if not ops and isinstance(op, str) and name not in WORKERS:
        raise ValueError(f"Torch has no operator named {name!r}. Pass one such as torch.mm.")
    return name, [each for each in ops if schema(each).overload == overload] or ops


def _tables(rule: Rule, ops: list[Operator]) -> list[str]:
    name = schema(ops[0]).name
    own = [op for op in rule.ops if schema(overloads(op)[0]).name == name]
    return [_table(rule, rule.example_calls(op)[0]) for op in own]


def _table(rule: Rule, call: Call) -> str:
    given = [*zip(call.arguments, call.args, strict=False), *call.kwargs.items()]
    arguments = ", ".join(f"{name}={_in_short(value)}" for name, value in given)
    lines = [f"{schema(call.op).name}({arguments})"]
    for signature in (*rule.signatures(call), all_broadcast(call)):
        note = f"  (if the number of pieces divides {signature.granule})"
        note = note if signature.granule else "  (cut anew)" * bool(signature.most_pieces)
        lines.append(f"  {signature}{note}")
    return "\n".join(lines)


def _in_short(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"<{'x'.join(map(str, value.shape)) or 'scalar'}>"
    return f"[{', '.join(map(_in_short, value))}]" if isinstance(value, list) else repr(value)


def _without_example(name: str, ops: list[Operator]) -> str:
    for op in ops:
        if rules := entry_of(op).rules:  # pointwise, so any tensors of one shape serve
            args = [like(4, 6) for each in schema(op).arguments if each.takes_tensors]
            names = [each.name for each in schema(op).arguments if each.takes_tensors]
            results = args[:1] * len(schema(op).returned_arguments)
            call = Call(op, (), dict(zip(names, args, strict=True)), results)
            return _table(rules[0], call)
    is_restated = any(each.is_restatement for op in ops for each in entry_of(op).handlers)
    if not ops or (is_restated and not makes_tensor_on_device(ops[0])):
        return f"{name} is made of other operators. To see which, run it inside record()."
    if any(map(may_draw, ops)):
        return f"{name} is random: every rank draws the whole result, and keeps its piece."
    return f"{name} has no rule: its inputs are gathered to B, and its results are B."
