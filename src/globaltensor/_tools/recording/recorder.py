"""``record``: turns the core's events into a graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from globaltensor._naming import public
from globaltensor._tensor.conversions import GRADIENT_OF_LEAF
from globaltensor._tensor.events import Cause, Observer, Step, observing
from globaltensor._tensor.state import State
from globaltensor._tools.recording.graph import Graph
from globaltensor._tools.recording.progress import progress
from globaltensor._tools.recording.steps import Op, Transfer, Value
from globaltensor._tools.recording.tracking import (
    INPUT_GRAD,
    WEIGHT,
    WEIGHT_GRAD,
    Identity,
    Moment,
    Tracker,
    keeps_value,
)
from globaltensor._tools.recording.traffic import traffic
from globaltensor._values.layout import Layout
from globaltensor._world.current import current_world

# Between two nodes, autograd casts a gradient to its tensor's dtype and adds it to the others.
_FINISHING = ("_to_copy", "add", "add_")


@public("globaltensor.record")
@contextmanager
def record(module: torch.nn.Module | None = None) -> Iterator[Graph]:
    """Capture the operators and transfers of a block, forward and backward, as a graph."""
    if module is not None and not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"record takes the module whose layers it should name, not a {type(module).__name__}. "
            "Run the code to record inside `with record() as graph:`."
        )
    world, tracker = current_world(), Tracker()
    recorder = _Recorder(tracker)
    if module is not None:
        tracker.sites.add_root(module)
    try:
        with observing(world, recorder):
            yield Graph(recorder.steps, tracker.parameters, tracker.sites.known_paths, world.size)
    finally:
        progress.erase()


class _Recorder(Observer):
    def __init__(self, tracker: Tracker) -> None:
        self.steps: list[Op | Transfer] = []
        self._tracker = tracker
        # Only the next node tells whose gradient autograd was finishing. By the number of each
        # such gradient, these are the positions of the transfers that were made for it.
        self._made_for: dict[int, list[int]] = {}
        self._since_last_step: list[int] = []

    def before_transfer(self, source: State, target: Layout, cause: Cause) -> None:
        if (sent := traffic(source.spec, target)) is None:
            return
        moment = self._tracker.now()
        identity = self._tracker.identify(source, cause, moment)
        if identity.role == INPUT_GRAD:
            self._since_last_step.append(len(self.steps))
        self.steps.append(
            Transfer(
                sent.kind,
                _value(source, source.spec.layout, identity),
                _value(source, target, identity),
                sent.bytes,
                identity.role,
                cause=".grad" if cause.name == GRADIENT_OF_LEAF.name else cause.name,
                explicit=not cause.is_operator and cause.name != GRADIENT_OF_LEAF.name,
                module=moment.site.module,
                phase=_phase(moment),
                line=moment.site.line,
            )
        )

    def after_step(self, step: Step) -> None:
        moment = self._tracker.now()
        inputs, outputs = self._tracker.follow(step, moment)
        if moment.in_backward:
            self._revise_roles(step, inputs, outputs)
        self._since_last_step.clear()
        if keeps_value(step):
            return
        results = zip(step.outputs, outputs, strict=True)
        op = Op(
            step.cause.name,
            moment.site.module,
            _phase(moment),
            moment.site.line,
            step.is_fallback,
            tuple(_value(state, state.spec.layout, identity) for state, identity in results),
            tuple(map(_value, step.inputs, step.layouts, inputs)),
        )
        self.steps.append(op)
        if (first := step.inputs[0]).spec.layout.placement.type == "meta":
            progress.update(first.world, len(self.steps), op.phase, op.module)

    def _revise_roles(self, step: Step, inputs: list[Identity], outputs: list[Identity]) -> None:
        for identity in inputs:
            if identity.role == WEIGHT_GRAD:
                for at in self._made_for.pop(identity.number, ()):
                    self.steps[at] = replace(self.steps[at], role=WEIGHT_GRAD)  # type: ignore[arg-type]
        if step.cause.name in _FINISHING:
            earlier = [at for each in inputs for at in self._made_for.pop(each.number, ())]
            if positions := earlier + self._since_last_step:
                self._made_for[outputs[0].number] = positions


def _phase(moment: Moment) -> str:
    return "backward" if moment.in_backward else "forward"


def _value(state: State, layout: Layout, identity: Identity) -> Value:
    spec, is_weight = state.spec, identity.role == WEIGHT
    return Value(
        identity.name,
        spec.shape,
        spec.dtype,
        layout.placement,
        layout.sbp,
        identity.number,
        is_weight,
    )
