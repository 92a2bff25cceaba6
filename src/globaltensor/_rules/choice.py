"""Which signature an operator uses on each axis of the placement."""

import math
from collections.abc import Collection, Sequence
from itertools import product

from globaltensor._boxing.planner import plan
from globaltensor._rules.rule import Signature
from globaltensor._values.layout import Layout
from globaltensor._values.placement import Placement, grid_shape
from globaltensor._values.sbp import Sbp, partial_sum, split_dim
from globaltensor._values.spec import Spec


def choose(
    signatures: Sequence[Signature],
    placement: Placement,
    inputs: Sequence[Spec],
    written: Collection[int],
) -> tuple[Signature, ...]:
    """Return a signature for each axis. One of ``signatures`` must be the all-broadcast one."""
    sizes = grid_shape(placement)
    held = [tuple(spec.layout.sbp[axis] for spec in inputs) for axis in range(len(sizes))]
    options = [[each for each in signatures if _is_in_reach(each, sbp)] for sbp in held]
    candidates = [choice for choice in product(*options) if _lines_up(choice, sizes)]

    def cost(choice: Sequence[Signature]) -> tuple[int, ...]:
        targets_changed = weights_moved = bytes_sent = changed = 0
        for at, spec in enumerate(inputs):
            layout = Layout(placement, tuple(signature.inputs[at] for signature in choice))
            if layout != spec.layout:
                sent = plan(spec.layout, layout, spec.shape).elements_sent * spec.dtype.itemsize
                targets_changed += at in written
                weights_moved += sent * spec.is_weight
                bytes_sent += sent
                changed += 1
        return targets_changed, weights_moved, bytes_sent, changed

    for choice in candidates:
        if [signature.inputs for signature in choice] == held:
            return choice
    return min(candidates, key=cost)


def _is_in_reach(signature: Signature, held: Sequence[Sbp]) -> bool:
    """Never convert into P, and add no split that no input has."""
    pairs = list(zip(signature.inputs, held, strict=True))
    if any(wanted == partial_sum != own for wanted, own in pairs):
        return False
    splits = any(split_dim(sbp) is not None for sbp in (*signature.inputs, *signature.outputs))
    return not splits or any(wanted == own for wanted, own in pairs if split_dim(own) is not None)


def _lines_up(choice: Sequence[Signature], sizes: Sequence[int]) -> bool:
    return all(
        signature.granule
        % math.prod(size for other, size in zip(choice, sizes, strict=True) if other == signature)
        == 0
        for signature in choice
    )
