"""Pointwise operators that are linear, random or lack torch's tag for it, and new tensors."""

import torch

from globaltensor._rules.call import Call, like
from globaltensor._rules.kernels import with_full_buffer, with_piece_shape
from globaltensor._rules.notation import Signature
from globaltensor._rules.rule import RandomRule, Rule, ShapeOnlyRule
from globaltensor._torch_private import define_operator
from globaltensor._values.sbp import broadcast, partial_sum

aten = torch.ops.aten
# A cast under which a partial sum stays one, as each of its terms is rounded by itself.
cast_terms = define_operator(
    "cast_terms(Tensor self, ScalarType dtype) -> Tensor", lambda x, dtype: x.to(dtype, copy=True)
)
X, ROW, COLUMN = like(4, 6), like(6), like(4, 1)


class TermwiseRule(Rule):
    """The first result is partial if the operand is. Any other is alike for every term."""

    def signatures(self, call: Call) -> list[Signature]:
        outputs = partial_sum, *[broadcast] * (len(call.outputs) - 1)
        return [*super().signatures(call), Signature((partial_sum,), outputs)]


class DropoutRule(TermwiseRule, RandomRule):
    """Every term gets the same mask."""


RULES = [
    Rule(
        [aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor],
        "...->...",
        linear="self+other",
        examples=[(X, ROW), (COLUMN, ROW, {"alpha": 2})],
    ),
    Rule(aten.mul.Tensor, "...->...", linear="self other", examples=[(X, ROW), (COLUMN, 3)]),
    Rule([aten.mul.Scalar, aten.div.Scalar], "...->...", linear="self", examples=[(X, 3)]),
    Rule(aten.div.Tensor, "...->...", linear="self/other", examples=[(X, 3), (X, ROW)]),
    Rule(
        [aten.neg, aten.clone, aten.alias, aten.zero, aten._neg_view],
        "...->...",
        linear="self",
        examples=[(X,)],
    ),
    Rule(aten._to_copy, "...->...", linear="self", examples=[(X,), (X, {"dtype": torch.int32})]),
    Rule(aten._conj, "...->...", linear="self", examples=[(like(4, 6, dtype=torch.complex64),)]),
    Rule([aten.copy, aten._prelu_kernel], "...->...", examples=[(X, ROW)]),
    Rule(
        aten.where.self,
        "...->...",
        linear="self+other",
        examples=[(like(6, dtype=torch.bool), X, X)],
    ),
    Rule(aten.bucketize.Tensor, "...,_->...", examples=[(X, ROW)]),
    Rule(aten.isin.Tensor_Tensor, "...,_->...", examples=[(X, ROW)]),
    Rule(aten.fill, "...->...", examples=[(X, 3)]),
    Rule(aten.masked_fill, "...->...", examples=[(X, like(6, dtype=torch.bool), 3)]),
    Rule(aten.hardswish, "...->...", examples=[(X,)]),
    Rule([aten.floor_divide, aten.complex, aten.polar], "...->...", examples=[(X, X)]),
    Rule([aten.hardswish_backward, aten.hardsigmoid_backward], "...->...", examples=[(X, X)]),
    Rule(aten._prelu_kernel_backward, "...->...", examples=[(X, X, ROW)]),
    Rule([aten.hardtanh_backward, aten.softplus_backward], "...->...", examples=[(X, X, 0.5, 1)]),
    Rule(aten.leaky_relu_backward, "...->...", examples=[(X, X, 0.1, False)]),
    Rule(aten.elu_backward, "...->...", examples=[(X, 1, 1, 1, False, X)]),
    Rule(aten.log_sigmoid_forward.default, "...->...", kernel=with_full_buffer, examples=[(X,)]),
    Rule(aten.log_sigmoid_backward.default, "...->...", linear="grad_output", examples=[(X, X, X)]),
    DropoutRule(aten.native_dropout.default, "...->...", examples=[(X, 0.5, True)]),
    Rule(
        aten.native_dropout_backward.default,
        "...->...",
        linear="grad_output",
        examples=[(X, like(4, 6, dtype=torch.bool), 2.0)],
    ),
    TermwiseRule(cast_terms, "...->...", examples=[(X, torch.float64)]),
    ShapeOnlyRule([aten.empty_like, aten.zeros_like, aten.ones_like], examples=[(X,)]),
    ShapeOnlyRule(aten.full_like, examples=[(X, 3)]),
    ShapeOnlyRule(
        [aten.new_empty, aten.new_zeros, aten.new_ones],
        kernel=with_piece_shape(1),
        examples=[(X, [5]), (ROW, [2, 3]), (X, [])],
    ),
    ShapeOnlyRule(aten.new_full, kernel=with_piece_shape(1), examples=[(X, [5], 3)]),
]
