"""Runs an operator on each rank's pieces, after the boxing that its signature needs."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from globaltensor._rules.rule import Pieces, is_plain_factor
from globaltensor._rules.table import POINTWISE, rule_for
from globaltensor._tensor import fingerprint
from globaltensor._tensor.decision import Decision, Written, decide
from globaltensor._tensor.events import Cause, Step, observers, report
from globaltensor._tensor.operands import (
    common_placement,
    states_of,
    substitute,
    tensors_in,
    written_operands,
)
from globaltensor._tensor.state import State
from globaltensor._tensor.tensor import GlobalTensor, wrap, wrap_view
from globaltensor._tensor.whole import run_whole
from globaltensor._torch_private import Operator, applying_lazy_bits, schema
from globaltensor._values.box import Shape
from globaltensor._values.device import piece_device
from globaltensor._values.spec import Spec, spec_of
from globaltensor._world.current import current_world
from globaltensor._world.interface import World

_MOST_DECISIONS = 4096
# Simulated ranks share these. With each goes a fingerprint of the arguments that are not tensors.
_decisions: dict[tuple[Any, ...], tuple[Decision | None, int]] = {}


class Runner:
    """Runs one operator."""

    def __init__(self, op: Operator) -> None:
        self._op = op
        self._cause = Cause(schema(op).name, is_operator=True)
        # An optimizer's step size changes all the time, and changes no decision.
        rule = rule_for(op)
        self._ignores_floats = rule is not None and rule.equation == POINTWISE.equation

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [self, torch.get_default_dtype(), *kwargs]
        tensors: list[Any] = []
        marks: list[int] = []
        self._scan((*args, *kwargs.values()) if kwargs else args, key, tensors, marks)
        decision, digest = _decisions.get(tuple(key)) or self._decide(args, kwargs, key, tensors)
        if decision is None:
            return run_whole(self._op, args, kwargs, hash((digest, *marks)))

        world = current_world()
        if decision.simple_positions and not observers:
            result = self._run_simple(decision, world, args, kwargs, [digest, *marks])
            if result is not None:
                return result
        states = [x._state for x in tensors if type(x) is GlobalTensor and x._state.world is world]
        if len(states) < len(tensors):
            states = states_of(tensors, decision.placement)
        origin = hash((digest, *marks, *[state.fingerprint() for state in states]))
        used = self._aliases(decision, states) if decision.is_view or decision.written else states
        pieces = [
            state.read_as(layout, self._cause) if state is given else state.piece
            for state, given, layout in zip(used, states, decision.layouts, strict=True)
        ]
        mine = decision.pieces(world.rank)
        try:
            actual = self._compute(decision, mine, args, kwargs, pieces)
        except RuntimeError:
            if not decision.is_view:
                raise
            # The strides of this piece do not allow the view, though those of the whole do.
            used = [used[0].mirror(decision.layouts[0], self._cause)]
            actual = self._compute(decision, mine, args, kwargs, [used[0].piece])
        for at in decision.written:
            used[at].record_write(origin)

        results = _Results(self._op, decision, tensors, used[0], origin, iter(mine.output_shapes))
        result = results.wrap(decision.result, actual, mine.is_idle)
        if observers:
            outputs = [x._state for x in tensors_in([result]) if isinstance(x, GlobalTensor)]
            outputs = outputs or [states[at] for at in decision.written]
            report(
                world, Step(self._cause, states, decision.layouts, outputs, decision.is_fallback)
            )
        return result

    def _run_simple(
        self, decision: Decision, world: World, args: Any, kwargs: Any, marks: list[int]
    ) -> GlobalTensor | None:
        """Do the same in fewer steps, or return None on meeting anything unusual."""
        mine, spec, local = decision.pieces(world.rank), decision.result, list(args)
        if mine.is_idle:
            return None
        for at in decision.simple_positions:
            if type(args[at]) is not GlobalTensor or (state := args[at]._state).world is not world:
                return None
            local[at] = state.read()
            marks.append(state.fingerprint())
        try:
            piece = self._op(*local, **kwargs)
        except RuntimeError:
            if decision.is_view:
                return None
            raise
        if piece.shape != mine.output_shapes[0] or piece.dtype != spec.dtype:
            return None
        if decision.is_view:
            return wrap_view(State(piece, spec, world, hash(tuple(marks)), args[0]._state), args[0])
        return wrap(State(piece, spec, world, hash(tuple(marks))))

    def _scan(self, values: Any, key: list[Any], tensors: list[Any], marks: list[int]) -> None:
        for value in values:
            kind = type(value)
            if kind is GlobalTensor:
                tensors.append(value)
                key.append(value._state.spec)
            elif kind is list or kind is tuple:
                key.append(len(value))
                self._scan(value, key, tensors, marks)
            elif kind is float or kind is complex:
                marks.append(fingerprint.of_number(value))
                key.append((kind, is_plain_factor(value) if self._ignores_floats else value))
            elif isinstance(value, torch.Tensor):
                tensors.append(value)
                key.append((value.shape, value.stride(), value.dtype, value.is_conj()))
            else:
                key.append((kind, value))

    def _decide(
        self, args: Sequence[Any], kwargs: dict[str, Any], key: list[Any], tensors: list[Any]
    ) -> tuple[Decision | None, int]:
        op, decision = self._op, None
        written = written_operands(op, args, kwargs)
        if all(isinstance(tensors[at], GlobalTensor) for at in written):
            placement = common_placement(
                self._cause.name, [tensors[at] for at in written] + tensors
            )
            specs = [state.spec for state in states_of(tensors, placement)]
            with applying_lazy_bits():
                decision = decide(op, args, kwargs, specs, placement, written)
        found = decision, self.digest(key[2:])
        # A float that the key leaves out may be the reason why there is no decision.
        if decision is not None or not self._ignores_floats:
            if len(_decisions) >= _MOST_DECISIONS:
                del _decisions[next(iter(_decisions))]
            _decisions[tuple(key)] = found
        return found

    def digest(self, key: list[Any]) -> int:
        return fingerprint.of_text(f"{self._op} {[x for x in key if not isinstance(x, Spec)]}")

    def _aliases(self, decision: Decision, states: list[State]) -> list[State]:
        """Replace each operand that is viewed or written, and must move, with a mirror of it."""
        used, aliased = list(states), decision.written or [0]
        moves = [decision.layouts[at] is not states[at].spec.layout for at in aliased]
        # Writing a mirror back overwrites all of its base, which another target may share.
        if len(aliased) > 1 and (any(moves) or any(states[at].is_mirrored for at in aliased)):
            moves = [True] * len(aliased)
        for at, must_move in zip(aliased, moves, strict=True):
            if must_move:
                used[at] = states[at].mirror(decision.layouts[at], self._cause)
            if decision.written:
                used[at].check_writable()
        return used

    def _compute(
        self,
        decision: Decision,
        mine: Pieces,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        pieces: list[torch.Tensor],
    ) -> Any:
        if mine.is_idle:
            return None
        args, kwargs = substitute(args, kwargs, pieces)
        compute: Any = self._op
        if decision.kernel is not None:
            compute, args = decision.kernel, [mine, self._op, *args]
        if not decision.is_complex:
            return compute(*args, **kwargs)
        with applying_lazy_bits():
            return compute(*args, **kwargs)


class _Results:
    """Turns the pieces that an operator returned into global tensors."""

    __slots__ = ("_decision", "_first", "_op", "_operands", "_origin", "_shapes")

    def __init__(
        self,
        op: Operator,
        decision: Decision,
        operands: list[Any],
        first: State,
        origin: int,
        shapes: Iterator[Shape],
    ) -> None:
        self._op, self._decision, self._operands = op, decision, operands
        self._first, self._origin, self._shapes = first, origin, shapes

    def wrap(self, predicted: Any, actual: Any, is_idle: bool) -> Any:
        kind = type(predicted)
        if kind is Spec:
            return self._wrap_piece(predicted, actual, is_idle)
        if kind is Written:
            return self._operands[predicted.operand]
        if predicted is None:
            return None
        pairs = zip(predicted, [None] * len(predicted) if is_idle else actual, strict=True)
        return kind(self.wrap(*pair, is_idle) for pair in pairs)

    def _wrap_piece(self, spec: Spec, piece: Any, is_idle: bool) -> GlobalTensor | None:
        world, shape = self._first.world, next(self._shapes)
        if is_idle:
            device = piece_device(spec.layout.placement.type, world)
            allocate = torch.empty if device.type == "meta" else torch.zeros
            piece = allocate(shape, dtype=spec.dtype, device=device)
        elif piece is None:
            return None
        elif piece.shape != shape or piece.dtype != spec.dtype:
            spec = self._corrected(spec, piece)
        origin, self._origin = self._origin, self._origin + 1
        if not self._decision.is_view:
            piece = piece.resolve_conj() if self._decision.is_complex else piece
            return wrap(State(piece, spec, world, origin))
        return wrap_view(State(piece, spec, world, origin, view_of=self._first), self._operands[0])

    def _corrected(self, spec: Spec, piece: torch.Tensor) -> Spec:
        """Torch's shape inference is wrong for a few operators. Ranks with the result know best."""
        if spec.layout.is_whole and len(spec.layout.ranks) == self._first.world.size:
            return spec_of(piece, spec.layout)
        raise RuntimeError(
            f"Torch predicts a result of {spec.dtype} {spec.shape} for {self._op}, which a piece "
            f"of {piece.dtype} {tuple(piece.shape)} under {spec.layout} does not fit. "
            "Run this operator on tensors that are broadcast over the whole world."
        )


runner = cache(Runner)


def run(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run ``op`` by its rule, whatever other treatment it may have."""
    return runner(op)(args, kwargs)
