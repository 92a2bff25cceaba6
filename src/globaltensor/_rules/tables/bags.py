"""The steps of an embedding bag that torch has no operator for."""

import torch
import torch.nn.functional as F

from globaltensor._rules.call import ids, like
from globaltensor._rules.rule import Rule
from globaltensor._torch_private import define_operator


def _number_bags(
    indices: torch.Tensor, offsets: torch.Tensor | None, rows: int, has_end: bool
) -> torch.Tensor:
    # Torch checks the indices and the offsets, here against a table that takes no memory.
    table = indices.new_zeros((), dtype=torch.float64).expand(rows, 1)
    F.embedding_bag(indices, table, offsets, include_last_offset=has_end)
    if offsets is None:
        return indices.new_zeros(indices.shape, dtype=torch.int64)
    if not offsets.is_meta and (
        offsets.diff().lt(0).any() or (has_end and offsets[-1] < len(indices))
    ):
        raise RuntimeError(  # torch's answer would depend on the mode and the dtype
            "The offsets of embedding_bag must not decrease, and with include_last_offset the last "
            f"one must be the number of indices, {len(indices)}. Sort them, or cut the indices."
        )
    positions = torch.arange(len(indices), device=indices.device)
    return torch.searchsorted(offsets.contiguous(), positions, right=True) - 1


def _least_in_bags(
    values: torch.Tensor, bags: torch.Tensor, count: int, if_empty: float
) -> torch.Tensor:
    least = values.new_full((*values.shape[:-2], count, values.shape[-1]), if_empty)
    return least.scatter_reduce_(-2, bags.expand_as(values), values, "amin")


# The bag of each index. Without offsets, each row of indices is a bag 0 of its own.
number_bags = define_operator(
    "number_bags(Tensor indices, Tensor? offsets, int rows, bool has_end) -> Tensor", _number_bags
)
least_in_bags = define_operator(
    "least_in_bags(Tensor values, Tensor bags, int count, Scalar if_empty) -> Tensor",
    _least_in_bags,
)

RULES = [
    Rule(number_bags, "..._,_->..._", examples=[(ids(3, 5), None, 4, False)]),
    Rule(least_in_bags, "..._d->..._d", examples=[(like(3, 5, 6), ids(5, 6), 4, 1)]),
]
