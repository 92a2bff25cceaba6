"""``strict``: refuses the transfers that the user did not ask for."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from globaltensor._naming import public
from globaltensor._state.state import Cause, State
from globaltensor._torch_private import current_node, node_number
from globaltensor._trace.identities import GRADIENTS, WEIGHT
from globaltensor._trace.nodes import Op, Transfer
from globaltensor._trace.tracer import Tracer
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import in_short
from globaltensor._values.sbp import split, split_dim
from globaltensor._values.spec import Spec


@public("globaltensor.strict")
@contextmanager
def strict() -> Iterator[None]:
    """Inside this block, an operator that would move tensor data between ranks raises instead."""
    with _Refuser().observing(first=True):
        yield


class _Refuser(Tracer):
    def __init__(self) -> None:
        super().__init__(deque(maxlen=0))  # a block may run for ever, so keep no node
        # Layers transpose their weights, and backward formulas their operands, out of the user's
        # reach. For each such view: what it is a view of, and the autograd node that made it.
        self._transposes: WeakKeyDictionary[State, tuple[Spec, int]] = WeakKeyDictionary()

    def on_op(self, op: Op, first_operand: State | None, outputs: Sequence[State]) -> None:
        is_transpose = op.name in ("t", "transpose")
        if is_transpose and first_operand and (op.phase == "backward" or op.weights):
            self._transposes[outputs[0]] = self._within_reach(first_operand), _running_node()

    def on_transfer(self, transfer: Transfer, source: State, cause: Cause) -> None:
        if not cause.is_operator:
            return
        spec, wanted = self._within_reach(source), transfer.target
        assert wanted.placement is not None
        assert wanted.sbp is not None
        target = _for_base(Layout(wanted.placement, wanted.sbp), source.spec, spec)
        sent = f"the {transfer.kind} of {transfer.bytes:,} bytes"
        rule = f"strict forbids {sent} that {cause.name} needs."
        raise RuntimeError("\n".join([rule, *_advice(spec, target, transfer)]))

    def _within_reach(self, state: State) -> Spec:
        """Return the spec of the tensor that the user could convert in place of this one."""
        base, node = self._transposes.get(state, (state.spec, None))
        return base if base.is_weight or node == _running_node() else state.spec


def _running_node() -> int:
    return -1 if (node := current_node()) is None else node_number(node)


def _for_base(layout: Layout, view: Spec, base: Spec) -> Layout:
    """Return the layout of ``base`` under which its transposed ``view`` has ``layout``."""
    if view is base:
        return layout
    of_view, of_base = (list(zip(x.shape, x.stride, strict=True)) for x in (view, base))
    return Layout(
        layout.placement,
        tuple(
            sbp if (dim := split_dim(sbp)) is None else split(of_base.index(of_view[dim]))
            for sbp in layout.sbp
        ),
    )


def _advice(spec: Spec, target: Layout, transfer: Transfer) -> list[str]:
    is_recut = target == spec.layout  # by a slice or a join, which the user cannot ask for
    if is_recut or (target.is_whole and set(target.ranks) == set(spec.layout.ranks)):
        target = replicated(spec.layout.placement)  # serves too, and the placement stays
    noun = f"weight {transfer.source.name}".rstrip() if transfer.role == WEIGHT else "operand"
    sbp = repr(target.sbp[0] if len(target.sbp) == 1 else list(target.sbp))
    stays = target.placement == spec.layout.placement
    call = f"to_global({'' if stays else f'{in_short(target.placement)}, '}sbp={sbp})"
    way_out = f"convert the {noun} first, with {call}"
    if transfer.role in GRADIENTS:
        noun, way_out = "gradient", f"give the forward result to_global(grad_sbp={sbp})"
    elif transfer.phase == "backward":
        way_out = f"convert the {noun} before forward uses it, with {call}"
    return [
        f"  {noun}: shape {spec.shape}",
        f"  is: {spec.layout}",
        f"  must be: {target}",
        *([f"  module: {transfer.module}"] if transfer.module else []),
        *([f"  in the backward of: {transfer.line}"] if transfer.phase == "backward" else []),
        f"To ask for it, {way_out}.",
    ]
