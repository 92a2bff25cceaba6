"""Views, and operators that cut, join or pad."""

import torch

from globaltensor._rules.call import like
from globaltensor._rules.equations import (
    along_dim,
    inserting_dim,
    padding,
    permuting,
    reducing_whole_dims,
    repeating,
    reshaping,
    resizing,
)
from globaltensor._rules.kernels import (
    view_piece,
    window_of_select,
    window_of_slice,
    with_piece_shape,
)
from globaltensor._rules.rule import Example, ResizingRule, Rule, Target

aten = torch.ops.aten
X, CUBE = like(4, 6), like(3, 4, 6)


def _reshaping(ops: Target | list[Target], examples: list[Example]) -> Rule:
    return Rule(ops, reshaping, linear="self", kernel=view_piece, examples=examples)


RULES = [
    _reshaping(
        [aten.view.default, aten._unsafe_view],
        examples=[(X, [4, 2, 3]), (X, [-1]), (X, [6, 4]), (CUBE, [1, 12, 1, 6])],
    ),
    _reshaping(aten._reshape_alias, examples=[(X, [24], [1])]),
    _reshaping(aten.squeeze, examples=[(like(4, 1, 6),), (like(1, 4, 1), -1), (like(2, 1), 0)]),
    _reshaping(aten.unsqueeze, examples=[(X, 1), (X, 0), (like(1, 4), -1)]),
    Rule(
        aten.expand,
        "...->...",
        linear="self",
        kernel=with_piece_shape(1),
        examples=[(like(4, 1), [3, 4, 6]), (X, [-1, 6])],
    ),
    Rule(aten.t, permuting, linear="self", examples=[(X,), (like(6),)]),
    Rule(aten.transpose.int, permuting, linear="self", examples=[(CUBE, 0, 2), (CUBE, -1, 1)]),
    Rule(aten.permute, permuting, linear="self", examples=[(CUBE, [2, 0, 1]), (X, [-1, 0])]),
    ResizingRule(
        aten.slice.Tensor,
        resizing,
        linear="self",
        window=window_of_slice,
        examples=[(X, 1, 2, 5), (X, 0, None, None, 2), (X, 0, -4, 9)],
    ),
    Rule(
        aten.slice_backward,
        resizing,
        linear="grad_output",
        kernel=with_piece_shape(1),
        examples=[(like(4, 3), [4, 6], 1, 2, 5, 1), (X, [4, 6], 0, 0, 4, 1)],
    ),
    Rule(
        aten.select.int,
        reducing_whole_dims,
        linear="self",
        window=window_of_select,
        examples=[(X, 1, 2), (CUBE, -3, -1)],
    ),
    Rule(
        aten.select_backward,
        inserting_dim,
        linear="grad_output",
        kernel=with_piece_shape(1),
        examples=[(like(4), [4, 6], 1, 2), (X, [3, 4, 6], 0, -1)],
    ),
    Rule(aten.unbind.int, reducing_whole_dims, linear="self", examples=[(like(4, 2), 1), (X,)]),
    Rule(
        [aten.split.Tensor, aten.unsafe_split.Tensor],
        along_dim,
        linear="self",
        examples=[(X, 4, 1), (X, 4)],
    ),
    Rule(
        [aten.split_with_sizes, aten.unsafe_split_with_sizes],
        along_dim,
        linear="self",
        examples=[(X, [4, 2], 1), (X, [1, 3])],
    ),
    ResizingRule(
        aten.cat, along_dim, linear="tensors", examples=[([X, like(4, 3)], 1), ([X, X, X],)]
    ),
    Rule(aten.stack, inserting_dim, linear="tensors", examples=[([X, X], 1), ([X], -1)]),
    Rule(aten.repeat, repeating, examples=[(X, [1, 2]), (X, [3, 1, 1])]),
    Rule([aten.tril, aten.triu], "...__->...__", linear="self", examples=[(CUBE,)]),
    Rule(aten.constant_pad_nd, padding, examples=[(X, [1, 2], 3), (CUBE, [0, 0, 1, -1])]),
    Rule(aten.view_as_real, "...->..._", examples=[(like(4, 6, dtype=torch.complex64),)]),
    Rule(aten.view_as_complex, "..._->...", examples=[(like(4, 6, 2),)]),
]
