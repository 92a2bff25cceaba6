"""``strict``: refuses the transfers that the user did not ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from globaltensor._naming import public
from globaltensor._tensor.events import Cause, Observer, Step, observing
from globaltensor._tensor.state import State
from globaltensor._tools.recording.tracking import GRADIENTS, WEIGHT, Identity, Moment, Tracker
from globaltensor._tools.recording.traffic import traffic
from globaltensor._torch_private import current_node, node_number
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.sbp import split, split_dim
from globaltensor._values.spec import Spec
from globaltensor._world.current import current_world


@public("globaltensor.strict")
@contextmanager
def strict() -> Iterator[None]:
    """Inside this block, an operator that would move tensor data between ranks raises instead."""
    with observing(current_world(), _Refuser(), first=True):
        yield


class _Refuser(Observer):
    def __init__(self) -> None:
        self._tracker = Tracker()
        # Layers transpose their weights, and backward formulas their operands, out of the user's
        # reach. For each such view: what it is a view of, and the autograd node that made it.
        self._transposes: WeakKeyDictionary[State, tuple[Spec, int]] = WeakKeyDictionary()

    def after_step(self, step: Step) -> None:
        moment = self._tracker.now()
        self._tracker.follow(step, moment)
        base = step.inputs[0]
        if step.cause.name in ("t", "transpose") and (moment.in_backward or base.spec.is_weight):
            self._transposes[step.outputs[0]] = self._within_reach(base), _running_node()

    def before_transfer(self, source: State, target: Layout, cause: Cause) -> None:
        if not cause.is_operator or (sent := traffic(source.spec, target)) is None:
            return
        moment, spec = self._tracker.now(), self._within_reach(source)
        identity = self._tracker.identify(source, cause, moment)
        rule = f"strict forbids the {sent.kind} of {sent.bytes:,} bytes that {cause.name} needs."
        advice = _advice(spec, _for_base(target, source.spec, spec), identity, moment)
        raise RuntimeError("\n".join([rule, *advice]))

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


def _advice(spec: Spec, target: Layout, identity: Identity, moment: Moment) -> list[str]:
    if target.is_whole and set(target.ranks) == set(spec.layout.ranks):
        target = replicated(spec.layout.placement)  # as good, and the placement stays
    noun = f"weight {identity.name}".rstrip() if identity.role == WEIGHT else "operand"
    sbp = repr(target.sbp[0] if len(target.sbp) == 1 else list(target.sbp))
    stays = target.placement == spec.layout.placement
    call = f"to_global(sbp={sbp})" if stays else f"to_global({target.placement}, sbp={sbp})"
    way_out = f"convert the {noun} first, with {call}"
    if identity.role in GRADIENTS:
        noun, way_out = "gradient", f"give the forward result to_global(grad_sbp={sbp})"
    elif moment.in_backward:
        way_out = f"convert the {noun} before forward uses it, with {call}"
    return [
        f"  {noun}: shape {spec.shape}",
        f"  is: {spec.layout}",
        f"  must be: {target}",
        *([f"  module: {moment.site.module}"] if moment.site.module else []),
        *([f"  in the backward of: {moment.site.line}"] if moment.in_backward else []),
        f"To ask for it, {way_out}.",
    ]
