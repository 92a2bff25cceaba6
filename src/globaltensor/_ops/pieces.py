"""Binds a step to one rank's pieces: box the operands, compute, and wrap the results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from globaltensor._ops.deciding import Step, Written, without_device
from globaltensor._rules.rule import Pieces
from globaltensor._state.state import State
from globaltensor._state.wrapper import Wrapper, state_on, wrap, wrap_view
from globaltensor._torch_private import kernel_of
from globaltensor._values.arguments import substitute
from globaltensor._values.box import Shape
from globaltensor._values.device import piece_device
from globaltensor._values.spec import Spec, spec_of
from globaltensor._world.current import current_world

Arguments = Sequence[Any]
# Given the operands, the arguments, the keyword arguments and the fingerprint of the call.
Closure = Callable[[list[Any], Arguments, dict[str, Any], int], Any]
# The stages. Each is a closure too, which has worked out beforehand all that it can.
Boxing = Callable[[list[Any]], list[State]]
Computing = Callable[[list[State], Arguments, dict[str, Any]], Any]
Wrapping = Callable[[Any, list[Any], State, int], Any]


def bind_to_pieces(cls: type[Wrapper], step: Step, rank: int) -> Closure:
    shapes = [spec.layout.piece_shape(spec.shape, rank) for spec in step.outputs]
    box = _boxing(step)
    compute = _computing(step, rank, shapes)
    wrap_result = _wrapping(cls, step, step.result, enumerate(shapes))
    written = step.written

    def closure(operands: list[Any], args: Arguments, kwargs: Any, fingerprint: int) -> Any:
        states = box(operands)
        for at in written:
            states[at].check_writable()
        result = compute(states, args, kwargs)
        for at in written:
            states[at].note_write(fingerprint)
        return wrap_result(result, operands, states[0], fingerprint)

    return closure


def _boxing(step: Step) -> Boxing:
    """The stage that gives each operand a state under the layout that the kernel needs."""
    moving = [at for at, spec in enumerate(step.inputs) if spec.layout != step.layouts[at]]
    aliased = [0] if step.is_view else step.written
    if not moving and not step.plain and len(aliased) < 2:
        return _states

    def box(operands: list[Any]) -> list[State]:
        states = [state_on(x, step.placement) for x in operands]
        # Writing one mirror back may overwrite another target, so then all targets get mirrors.
        needs_mirrors = any(at in moving for at in aliased) or (
            len(aliased) > 1 and any(states[at].mirror for at in aliased)
        )
        for at in aliased if needs_mirrors else ():
            states[at] = states[at].mirrored(step.layouts[at], step.cause, step.window)
        for at in moving:
            if at not in aliased:
                piece = states[at].read_as(step.layouts[at], step.cause)
                states[at] = State(piece, copies[at], states[at].world, 0)
        return states

    copies = {at: step.inputs[at].on(step.layouts[at]) for at in moving}
    return box


def _states(operands: list[Wrapper]) -> list[State]:
    return [x._state for x in operands]


def _computing(step: Step, rank: int, shapes: list[Shape]) -> Computing:
    """The stage that runs the kernel on the pieces."""
    boxes = [layout.box(x.shape, rank) for layout, x in zip(step.layouts, step.inputs, strict=True)]
    # A rank with no items adds nothing, and many kernels refuse empty tensors.
    if step.placement.type == "meta" or any(
        box is None or (step.reads_values and all(spec.shape) and not all(box))
        for box, spec in zip(boxes, step.inputs, strict=True)
    ):
        return _idling(step, shapes)
    kernel, positions = kernel_of(step.op), step.positions
    if step.kernel is not None:
        pieces = Pieces([x.shape for x in step.inputs], [box or () for box in boxes], shapes)
        kernel = partial(step.kernel, pieces, step.op)

    def compute(states: list[State], args: Arguments, kwargs: dict[str, Any]) -> Any:
        if positions is None:
            args, kwargs = substitute(args, without_device(kwargs), map(State.read, states))
        else:
            args = list(args)
            for at, state in zip(positions, states):  # noqa: B905 (strict would be slower)
                args[at] = state.read()
        return kernel(*args, **kwargs)

    def compute_view(states: list[State], args: Arguments, kwargs: dict[str, Any]) -> Any:
        states[0].read()  # an error in refreshing a mirror is none of those meant below
        try:
            return compute(states, args, kwargs)
        except RuntimeError:
            # The strides of this piece do not allow the view, though those of the whole do.
            states[0] = states[0].mirrored(step.layouts[0], step.cause)
            return compute(states, args, kwargs)

    return compute_view if step.is_view else compute


def _idling(step: Step, shapes: list[Shape]) -> Computing:
    """In place of computing: this rank's pieces of the results are zeros."""
    shape_of = dict(zip(step.outputs, shapes, strict=True))

    def zeros(result: Any) -> Any:
        if type(result) in (list, tuple):
            return [zeros(each) for each in result]
        if not isinstance(result, Spec):
            return None
        device = piece_device(step.placement.type, current_world())
        allocate = torch.empty if device.type == "meta" else torch.zeros
        return allocate(shape_of[result], dtype=result.dtype, device=device)

    def idle(states: list[State], args: Arguments, kwargs: dict[str, Any]) -> Any:
        for state in states:
            state.read()  # a mirror is refreshed by all ranks together
        return zeros(step.result)

    return idle


def _wrapping(
    cls: type[Wrapper], step: Step, predicted: Any, numbered: Iterator[tuple[int, Shape]]
) -> Wrapping:
    """The stage that turns what the kernel returned into global tensors."""
    if predicted is None:
        return lambda result, operands, first, fingerprint: None
    if isinstance(predicted, Written):
        at = predicted.operand
        return lambda result, operands, first, fingerprint: operands[at]
    if not isinstance(predicted, Spec):
        parts = [_wrapping(cls, step, each, numbered) for each in predicted]
        return lambda results, *context: type(predicted)(
            part(result, *context) for part, result in zip(parts, results, strict=True)
        )
    (number, shape), dtype = next(numbered), predicted.dtype
    is_view, is_complex = step.is_view, dtype.is_complex

    def wrap_piece(piece: Any, operands: list[Any], first: State, fingerprint: int) -> Any:
        if piece is None:
            return None
        fits = piece.shape == shape and piece.dtype is dtype
        spec = predicted if fits else _corrected(step, predicted, piece)
        if is_view:
            return wrap_view(operands[0], first.view(piece, spec, fingerprint + number))
        piece = piece.resolve_conj() if is_complex else piece
        return wrap(cls, State(piece, spec, first.world, fingerprint + number))

    return wrap_piece


def _corrected(step: Step, spec: Spec, piece: torch.Tensor) -> Spec:
    """Torch's shape inference is wrong for a few operators. Ranks with the result know best."""
    if spec.layout.is_whole and len(spec.layout.ranks) == current_world().size:
        return spec_of(piece, spec.layout)
    raise RuntimeError(
        f"Torch predicts a result of {spec.dtype} {spec.shape} for {step.op}, which a piece "
        f"of {piece.dtype} {tuple(piece.shape)} under {spec.layout} does not fit. "
        "Run this operator on tensors that are broadcast over the whole world."
    )
