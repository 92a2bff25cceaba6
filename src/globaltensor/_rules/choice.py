"""Which signature an operator uses on each axis of the placement: list, price, choose."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

from globaltensor._boxing.cost import elements_sent
from globaltensor._rules.notation import Signature
from globaltensor._values.placement import grid_shape
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, split_dim
from globaltensor._values.spec import Spec

# An SBP for each operand, on one axis.
Column = tuple[Sbp, ...]


class Price(NamedTuple):
    """Compared in this order."""

    targets_changed: int
    weight_bytes: Fraction
    bytes: Fraction
    operands_changed: int


def candidates(
    signatures: Sequence[Signature], held: Column, makes_terms: bool = False
) -> list[Signature]:
    """Return those for one axis that add no split that no input has.

    Only with ``makes_terms`` may an operand become P, and only to join terms that others bring.
    """

    def is_in_reach(signature: Signature) -> bool:
        pairs = list(zip(signature.inputs, held, strict=True))
        kept = {old for new, old in pairs if new == old}
        spread = {old for new, old in pairs if new == partial_sum != old}
        if spread and not makes_terms:
            return False
        if any(split_dim(sbp) is not None for sbp in (*signature.inputs, *signature.outputs)):
            return any(split_dim(sbp) is not None for sbp in kept)
        return not spread or (spread == {broadcast} and partial_sum in kept)

    return list(filter(is_in_reach, signatures))


def price(wanted: Sequence[Column], inputs: Sequence[Spec], written: Collection[int]) -> Price:
    """Return what it takes to give the operands these SBPs, one column for each axis."""
    sent = {}
    for at, (spec, sbp) in enumerate(zip(inputs, zip(*wanted, strict=True), strict=True)):
        if sbp != spec.layout.sbp:
            grid = grid_shape(spec.layout.placement)
            sent[at] = elements_sent(spec.layout.sbp, sbp, grid, spec.shape) * spec.dtype.itemsize
    of_weights = sum((count for at, count in sent.items() if inputs[at].is_weight), Fraction())
    return Price(len(sent.keys() & written), of_weights, sum(sent.values(), Fraction()), len(sent))


def choose(
    signatures: Sequence[Signature],
    inputs: Sequence[Spec],
    written: Collection[int],
    makes_terms: bool = False,
) -> list[Signature]:
    """Return a signature for each axis. The first of ``signatures`` is the all-broadcast one.

    Each axis in turn takes its cheapest candidate, with the other axes as they stand. A second
    round lets the early axes allow for what the later ones took.
    """
    grid = grid_shape(inputs[0].layout.placement)
    held: list[Column] = list(zip(*(spec.layout.sbp for spec in inputs), strict=True))
    options = [candidates(signatures, column, makes_terms) for column in held]
    wanted = list(held)
    chosen: dict[int, Signature] = {}

    def lines_up(axis: int, signature: Signature) -> bool:
        others = (grid[at] for at, other in chosen.items() if at != axis and other == signature)
        pieces = grid[axis] * math.prod(others)
        return signature.granule % pieces == 0 and pieces <= (signature.most_pieces or pieces)

    def price_of(axis: int, signature: Signature) -> Price:
        return price([*wanted[:axis], signature.inputs, *wanted[axis + 1 :]], inputs, written)

    for axis in [*range(len(grid))] * 2:
        possible = (each for each in options[axis] if lines_up(axis, each))
        chosen[axis] = min(possible, key=lambda each: price_of(axis, each))
        wanted[axis] = chosen[axis].inputs
    return list(chosen.values())
