"""Normalisation, embedding and losses."""

import torch

from globaltensor._rules import equations
from globaltensor._rules.call import ids, like
from globaltensor._rules.equations import MEAN, NO_REDUCTION, SUM
from globaltensor._rules.kernels import for_own_classes, look_up_own_rows, with_piece_batch_size
from globaltensor._rules.rule import LinearIfSmallerRule, Rule

aten = torch.ops.aten
X, ROW, CUBE, IMAGE = like(4, 6), like(6), like(3, 4, 6), like(3, 4, 6, 6)
ALL_GRADIENTS = [True, True, True]
# The batch, the channels, the pixels and the groups.
GROUPED = 3, 4, 36, 2


def _negative_log_likelihood(name: str, scores: torch.Tensor, target: torch.Tensor) -> list[Rule]:
    weight, each, one = like(scores.shape[1]), like(*target.shape), like()
    forward = [(scores, target, None, SUM, -100), (scores, target, weight, NO_REDUCTION, 1)]
    backward = [
        (one, scores, target, None, MEAN, -100, one),
        (each, scores, target, weight, NO_REDUCTION, 1, one),
    ]
    equation = equations.negative_log_likelihood
    return [
        Rule(getattr(aten, f"{name}_forward"), equation, kernel=for_own_classes, examples=forward),
        Rule(
            getattr(aten, f"{name}_backward"), equation, kernel=for_own_classes, examples=backward
        ),
    ]


RULES = [
    Rule(
        aten.native_layer_norm,
        equations.layer_norm,
        examples=[(X, [6], ROW, ROW, 1e-5), (CUBE, [4, 6], None, None, 1e-5)],
    ),
    Rule(
        aten.native_layer_norm_backward,
        equations.layer_norm,
        examples=[
            (X, X, [6], like(4, 1), like(4, 1), ROW, ROW, ALL_GRADIENTS),
            (CUBE, CUBE, [4, 6], like(3, 1, 1), like(3, 1, 1), X, X, ALL_GRADIENTS),
        ],
    ),
    Rule(
        aten.native_group_norm,
        equations.group_norm,
        kernel=with_piece_batch_size(3),
        examples=[(IMAGE, like(4), like(4), *GROUPED, 1e-5), (X, None, None, 4, 6, 1, 2, 1e-5)],
    ),
    Rule(
        aten.native_group_norm_backward,
        equations.group_norm,
        kernel=with_piece_batch_size(5),
        examples=[(IMAGE, IMAGE, like(3, 2), like(3, 2), like(4), *GROUPED, ALL_GRADIENTS)],
    ),
    Rule(
        aten.embedding,
        "vd,...->...d",
        linear="weight",
        kernel=look_up_own_rows,
        examples=[(X, ids(3, 5))],
    ),
    LinearIfSmallerRule(
        aten.embedding_dense_backward,
        equations.embedding_backward,
        linear="grad_output",
        examples=[(like(3, 5, 6), ids(3, 5), 4, -1, False), (like(3, 5, 6), ids(3, 5), 4, 1, True)],
    ),
    # A loss that is reduced over a split is restated before it comes here.
    *_negative_log_likelihood("nll_loss", X, ids(4)),
    *_negative_log_likelihood("nll_loss2d", IMAGE, ids(3, 6, 6)),
    Rule(
        [aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss],
        equations.elementwise_loss,
        examples=[(X, X, NO_REDUCTION)],
    ),
    Rule(
        [aten.mse_loss_backward, aten.soft_margin_loss_backward],
        equations.elementwise_loss,
        examples=[(X, X, X, NO_REDUCTION)],
    ),
    Rule(
        [aten.smooth_l1_loss_backward, aten.huber_loss_backward],
        equations.elementwise_loss,
        examples=[(X, X, X, NO_REDUCTION, 1.0)],
    ),
    Rule(
        aten.binary_cross_entropy, equations.elementwise_loss, examples=[(X, X, ROW, NO_REDUCTION)]
    ),
    Rule(
        aten.binary_cross_entropy_backward,
        equations.elementwise_loss,
        examples=[(X, X, X, ROW, NO_REDUCTION)],
    ),
    Rule(
        aten.binary_cross_entropy_with_logits,
        equations.elementwise_loss,
        examples=[(X, X, ROW, ROW, NO_REDUCTION)],
    ),
]
