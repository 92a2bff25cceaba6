"""``strict``: refuses the transfers that the user did not ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from globaltensor._naming import public
from globaltensor._tensor.events import Cause, Observer, Step, observing
from globaltensor._tensor.state import State
from globaltensor._tools.recording.tracking import GRADIENTS, WEIGHT, Tracker
from globaltensor._tools.recording.traffic import traffic
from globaltensor._values.layout import Layout, replicated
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

    def after_step(self, step: Step) -> None:
        self._tracker.follow(step, self._tracker.now())

    def before_transfer(self, source: State, target: Layout, cause: Cause) -> None:
        if not cause.is_operator or (sent := traffic(source.spec, target)) is None:
            return
        spec, moment = source.spec, self._tracker.now()
        identity = self._tracker.identify(source, cause, moment)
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
        lines = [
            f"strict forbids the {sent.kind} of {sent.bytes:,} bytes that {cause.name} needs.",
            f"  {noun}: shape {spec.shape}",
            f"  is: {spec.layout}",
            f"  must be: {target}",
            *([f"  module: {moment.site.module}"] if moment.site.module else []),
            *([f"  in the backward of: {moment.site.line}"] if moment.in_backward else []),
            f"To ask for it, {way_out}.",
        ]
        raise RuntimeError("\n".join(lines))
