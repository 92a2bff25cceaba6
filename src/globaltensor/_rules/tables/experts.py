"""The grouped product of a mixture of experts, which multiplies each group of tokens by itself."""

from itertools import pairwise
from typing import Any

from globaltensor._rules.call import Call, ids, like
from globaltensor._rules.rule import Pieces, Rule
from globaltensor._torch_private import Operator, define_operator

# In bytes. Torch wants the rows of the factors to be so aligned, and aligns those of the result.
ROW_ALIGNMENT = 16
# By the numbers of dimensions of the factors. Groups are cut from `t`, and `g` counts them.
_EQUATIONS = {
    (2, 3): "tk,gkn,_->tn",
    (3, 2): "gmk,kt,_->mt",
    (2, 2): "mt,tn,_->_mn",
    (3, 3): "gmk,gkn->gmn",
}


def _multiply(a: Any, b: Any, ends: Any, first_token: int = 0, first_group: int = 0) -> Any:
    """The factors may be pieces, which begin at this token and this group."""
    groups = () if a.ndim != b.ndim else (len(a if ends is None else ends),)
    columns = b.size(-1)
    padded = columns + -columns % (ROW_ALIGNMENT // a.itemsize)
    result = a.new_zeros(*groups, a.size(-2), padded)[..., :columns]
    if a.is_meta:
        return result
    if ends is None:
        return result.baddbmm_(a, b)
    bounds = [max(end - first_token, 0) for end in (0, *ends.tolist())]
    tokens = [slice(*pair) for pair in pairwise(bounds)][first_group:]
    for of_group, own in zip(
        a if a.ndim == 3 else b if b.ndim == 3 else result, tokens, strict=False
    ):
        if a.ndim == 3:
            result[:, own].addmm_(of_group, b[:, own])
        elif b.ndim == 3:
            result[own].addmm_(a[own], of_group)
        else:
            of_group.addmm_(a[:, own], b[own])
    return result


def _multiply_pieces(pieces: Pieces, op: Operator, a: Any, b: Any, ends: Any) -> Any:
    letters = _EQUATIONS[a.ndim, b.ndim].replace(",", "")
    ranges = dict(zip(letters, (*pieces.input_boxes[0], *pieces.input_boxes[1]), strict=False))
    return _multiply(a, b, ends, *(ranges.get(letter, range(0)).start for letter in "tg"))


def _equation(call: Call) -> str:
    return _EQUATIONS[call["a"].ndim, call["b"].ndim]


# Unlike torch's, it takes pieces of any strides, and gives zeros for tokens that are in no group.
grouped_mm = define_operator("grouped_mm(Tensor a, Tensor b, Tensor? ends) -> Tensor", _multiply)

RULES = [
    Rule(
        grouped_mm,
        _equation,
        linear="a b",
        kernel=_multiply_pieces,
        examples=[
            (like(4, 6), like(7, 6, 5), ids(7)),
            (like(7, 5, 6), like(6, 4), ids(7)),
            (like(5, 4), like(4, 6), ids(7)),
            (like(3, 4, 6), like(3, 6, 5), None),
        ],
    )
]
