"""Products of vectors and matrices."""

import torch

from globaltensor._rules import equations
from globaltensor._rules.call import like
from globaltensor._rules.rule import Rule
from globaltensor._torch_private import define_operator

aten = torch.ops.aten


def _multiply(a: torch.Tensor, b: torch.Tensor, equation: str) -> torch.Tensor:
    product = torch.einsum(equation, a, b)
    # `contiguous` would keep any stride for a dimension of size 1, and convolutions read those.
    return product.contiguous().as_strided((product.numel(),), (1,)).view(product.shape)


# A product that keeps its batch dimensions, which torch's own would flatten.
matmul = define_operator("matmul(Tensor a, Tensor b, str equation) -> Tensor", _multiply)
X, ROW, BATCH, WEIGHT = like(4, 6), like(6), like(3, 4, 6), like(6, 5)

RULES = [
    Rule(aten.mm.default, "mk,kn->mn", linear="self mat2", examples=[(X, WEIGHT)]),
    Rule(aten.bmm.default, "bmk,bkn->bmn", linear="self mat2", examples=[(BATCH, like(3, 6, 5))]),
    Rule(aten.mv, "mk,k->m", linear="self vec", examples=[(X, ROW)]),
    Rule(aten.dot, "k,k->", linear="self tensor", examples=[(ROW, ROW)]),
    Rule(
        aten.addmm.default,
        equations.product_with_bias,
        examples=[(like(5), X, WEIGHT), (like(4, 1), X, WEIGHT), (like(), X, WEIGHT)],
    ),
    Rule(
        aten.baddbmm.default,
        equations.product_with_bias,
        examples=[(like(5), BATCH, like(3, 6, 5)), (like(3, 1, 5), BATCH, like(3, 6, 5))],
    ),
    Rule(aten.addmv, equations.product_with_bias, examples=[(like(4), X, ROW), (like(1), X, ROW)]),
    Rule(
        aten.linear.default,
        equations.linear_layer,
        linear="input+bias weight+bias",
        examples=[(BATCH, like(5, 6)), (BATCH, like(5, 6), like(5))],
    ),
    Rule(
        matmul,
        lambda call: call["equation"],
        linear="a b",
        examples=[
            (BATCH, WEIGHT, "bmk,kn->bmn"),
            (BATCH, like(1, 6, 5), "bmk,bkn->bmn"),
            (BATCH, like(3, 4, 5), "bmk,bmn->kn"),
        ],
    ),
]
