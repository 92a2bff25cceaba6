"""How an operator will run, worked out from shapes and layouts alone, and so alike on all ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from globaltensor._rules.choice import choose
from globaltensor._rules.rule import Call, Kernel, Pieces, Signature, all_broadcast
from globaltensor._rules.table import rule_for
from globaltensor._tensor.operands import substitute
from globaltensor._tensor.prediction import UNKNOWN, predicted
from globaltensor._torch_private import Operator, schema
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import Placement
from globaltensor._values.spec import Spec, spec_of

_WEIGHT_KEEPERS = ("_to_copy", "clone")


class Written(NamedTuple):
    """A result that is the operand at this index."""

    operand: int


@dataclass(slots=True)
class Decision:
    placement: Placement
    inputs: Sequence[Spec]
    # The layout that each operand must have. It is the operand's own object if it need not move.
    layouts: Sequence[Layout]
    written: Sequence[int]
    # The operator's result, with a Spec or a Written in place of each tensor.
    result: Any
    outputs: Sequence[Spec]
    kernel: Kernel | None
    is_view: bool
    is_fallback: bool
    reads_values: bool
    is_complex: bool
    # In the commonest case no operand moves or is written, and the operator itself gives one real
    # result. Then these are the positions of the operands, if all are plain positional arguments.
    simple_positions: Sequence[int] = ()
    _pieces: dict[int, Pieces] = field(default_factory=dict)

    def pieces(self, rank: int) -> Pieces:
        if (known := self._pieces.get(rank)) is None:
            pairs = zip(self.layouts, self.inputs, strict=True)
            boxes = [layout.box(spec.shape, rank) for layout, spec in pairs]
            shapes = [spec.shape for spec in self.inputs]
            # A rank with no items adds nothing, and many kernels refuse empty tensors.
            is_idle = self.placement.type == "meta" or any(
                box is None or (self.reads_values and all(shape) and not all(box))
                for box, shape in zip(boxes, shapes, strict=True)
            )
            outputs = [spec.layout.piece_shape(spec.shape, rank) for spec in self.outputs]
            known = Pieces(shapes, [box or () for box in boxes], outputs, is_idle)
            self._pieces[rank] = known
        return known


def decide(
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Sequence[Spec],
    placement: Placement,
    written: Sequence[int],
) -> Decision | None:
    """Return None if only the values can tell what the operator returns, or that it raises."""
    declared, metas = schema(op), [spec.meta() for spec in inputs]
    args, kwargs = substitute(args, kwargs, metas)
    result = predicted(op, args, kwargs, placement.type)
    if result is UNKNOWN or any(metas[at].shape != inputs[at].shape for at in written):
        return None

    call, rule = Call(op, args, kwargs, result), rule_for(op)
    targets = {id(metas[at]): at for at in written}
    returned = [targets.get(id(output)) for output in _tensors(result)]
    signatures = [all_broadcast(call), *(rule.signatures(call) if rule else ())]
    signatures = [each for each in signatures if _writes_in_place(each, returned)]
    # An operand from another placement arrives whole.
    here = [x if x.layout.placement == placement else x.on(replicated(placement)) for x in inputs]
    choice = choose(signatures, placement, here, written)

    wanted = [Layout(placement, sbp) for sbp in zip(*(each.inputs for each in choice), strict=True)]
    produced = iter(zip(*(each.outputs for each in choice), strict=True))
    is_view = declared.is_view or declared.name == "_unsafe_view"
    is_weight = inputs[0].is_weight and (is_view or declared.name in _WEIGHT_KEEPERS)
    outputs: list[Spec] = []

    def described(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(described, value))
        if value is None:
            return None
        layout = Layout(placement, next(produced))
        if id(value) in targets:
            return Written(targets[id(value)])
        outputs.append(spec_of(value if is_view else value.resolve_conj(), layout, is_weight))
        return outputs[-1]

    decision = Decision(
        placement,
        inputs,
        [
            x.layout if x.layout == layout else layout
            for x, layout in zip(inputs, wanted, strict=True)
        ],
        written,
        described(result),
        outputs,
        rule.kernel if rule else None,
        is_view,
        is_fallback=rule is None and not all(x.layout.is_whole for x in inputs),
        reads_values=rule is None or rule.equation is not None,
        is_complex=any(x.dtype.is_complex or x.neg for x in (*inputs, *outputs)),
    )
    positions = [at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    stays = len(positions) == len(inputs) and wanted == [x.layout for x in inputs]
    is_unusual = written or decision.kernel or decision.is_complex
    if stays and not is_unusual and isinstance(decision.result, Spec):
        decision.simple_positions = positions
    return decision


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from _tensors(item)
    elif result is not None:
        yield result


def _writes_in_place(signature: Signature, returned: Sequence[int | None]) -> bool:
    pairs = zip(returned, signature.outputs, strict=True)
    return all(at is None or signature.inputs[at] == sbp for at, sbp in pairs)
