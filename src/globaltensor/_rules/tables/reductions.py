"""Reductions, and other work along chosen dimensions."""

import torch

from globaltensor._rules.call import like
from globaltensor._rules.equations import (
    along_dim,
    reducing_whole_dims,
    summing_split_dims,
)
from globaltensor._rules.rule import Rule

aten = torch.ops.aten
X, CUBE = like(4, 6), like(3, 4, 6)
OVER_DIMS = [(X, [1]), (CUBE, [0, -1], {"keepdim": True})]
OVER_DIM = [(X, 1), (CUBE, -2, {"keepdim": True})]
ALONG_DIM = [(X, 1), (CUBE, -2)]

RULES = [
    Rule(aten.sum.default, summing_split_dims, linear="self", examples=[(X,)]),
    Rule(aten.sum.dim_IntList, summing_split_dims, linear="self", examples=[*OVER_DIMS, (X, [])]),
    Rule(aten.nansum, summing_split_dims, examples=OVER_DIMS),
    Rule(aten.mean.dim, reducing_whole_dims, linear="self", examples=OVER_DIMS),
    Rule([aten.amax, aten.amin, aten.logsumexp], reducing_whole_dims, examples=OVER_DIMS),
    Rule(
        [aten.var, aten.std, aten.var_mean, aten.std_mean], reducing_whole_dims, examples=OVER_DIMS
    ),
    Rule(
        [aten.max.dim, aten.min.dim, aten.argmax, aten.argmin],
        reducing_whole_dims,
        examples=OVER_DIM,
    ),
    Rule([aten.median.dim, aten.mode.default], reducing_whole_dims, examples=OVER_DIM),
    Rule(aten.kthvalue.default, reducing_whole_dims, examples=[(X, 2), (CUBE, 1, 1, True)]),
    Rule(aten.aminmax.default, reducing_whole_dims, examples=[(X, {"dim": 1})]),
    Rule(aten.count_nonzero.dim_IntList, summing_split_dims, examples=[(X, [1])]),
    Rule([aten.prod.dim_int, aten.any.dim, aten.all.dim], reducing_whole_dims, examples=OVER_DIM),
    Rule(
        aten.linalg_vector_norm, reducing_whole_dims, examples=[(X, 2, [1]), (CUBE, 1, [0], True)]
    ),
    Rule([aten._softmax, aten._log_softmax], along_dim, examples=[(X, 1, False), (X, -2, False)]),
    Rule(
        [aten._softmax_backward_data, aten._log_softmax_backward_data],
        along_dim,
        examples=[(X, X, 1, torch.float32), (X, X, 0, torch.float32)],
    ),
    Rule(
        [aten._safe_softmax, aten.cumprod, aten.logcumsumexp, aten.glu],
        along_dim,
        examples=ALONG_DIM,
    ),
    Rule(aten.glu_backward, along_dim, examples=[(like(4, 3), X, 1), (like(2, 6), X, 0)]),
    Rule(aten.cumsum, along_dim, linear="self", examples=ALONG_DIM),
    Rule(aten.sort, along_dim, examples=[(X,), (CUBE, 1, True)]),
    Rule(aten.topk, along_dim, examples=[(X, 2), (CUBE, 4, 1)]),
    Rule(aten.flip, along_dim, linear="self", examples=[(X, [1]), (CUBE, [0, -1])]),
    Rule(
        aten.roll,
        along_dim,
        linear="self",
        examples=[(X, [2], [1]), (CUBE, [1, 2], [0, 2]), (X, [2])],
    ),
]
