"""Every rule, declared once. An operator without one runs on whole tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from globaltensor._rules import equations as eq
from globaltensor._rules import kernels
from globaltensor._rules.matmul import matmul
from globaltensor._rules.rule import Call, Kernel, Rule
from globaltensor._torch_private import Operator, schema

# Keyed by "name.overload", or by "name" for all overloads that do not write to `out`.
RULES: dict[str, Rule] = {}
POINTWISE = Rule("...->...")


def rule(
    names: str,
    equation: str | Callable[[Call], str] | None,
    *example: Any,
    linear: str = "",
    kernel: Kernel | None = None,
) -> None:
    for name in names.split():
        RULES[name] = Rule(equation, example, tuple(linear.split()), kernel)


def like(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Stand for a tensor in an example."""
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape: int) -> torch.Tensor:
    return like(*shape, dtype=torch.int64)


@cache
def rule_for(op: Operator) -> Rule | None:
    """Return the operator's rule. In-place and foreach forms follow the plain one."""
    declared = schema(op)
    if not declared.returns_tensors or (op.namespace != "aten" and op is not matmul):
        return None
    name = declared.name if declared.name.endswith("__") else declared.name.removesuffix("_")
    if name.startswith("_foreach_"):
        return POINTWISE if _is_pointwise(name.removeprefix("_foreach_")) else None
    if not any(argument.is_written for argument in declared.arguments[1:]) and (
        found := RULES.get(f"{name}.{declared.overload}") or RULES.get(name)
    ):
        return found
    return POINTWISE if _is_pointwise(name, declared.overload) else None


def _is_pointwise(name: str, overload: str | None = None) -> bool:
    if name in RULES and RULES[name].equation == POINTWISE.equation:
        return True
    if (packet := getattr(torch.ops.aten, name, None)) is None or (name, overload) == ("max", None):
        return False
    candidates = [other for other in packet.overloads() if overload in (None, other)]
    return any(torch.Tag.pointwise in getattr(packet, other).tags for other in candidates)


X, ROW = like(4, 6), like(6)
COMPLEX = like(4, 6, dtype=torch.complex64)

# Pointwise. All that torch tags as such have a rule; these are linear too, or lack the tag.
rule("add.Tensor sub.Tensor rsub.Tensor", "...->...", X, ROW, linear="self+other")
rule("mul.Tensor", "...->...", X, ROW, linear="self other")
rule("mul.Scalar div.Scalar", "...->...", X, 3, linear="self")
rule("div.Tensor", "...->...", X, 3, linear="self/other")
rule("neg clone alias zero _to_copy _neg_view", "...->...", X, linear="self")
rule("_conj", "...->...", COMPLEX, linear="self")
rule("copy", "...->...", X, ROW)
rule("fill", "...->...", X, 3)
rule("masked_fill", "...->...", X, like(6, dtype=torch.bool), 3)
rule("hardswish", "...->...", X)
rule("floor_divide complex polar hardswish_backward hardsigmoid_backward", "...->...", X, X)
rule("_prelu_kernel", "...->...", X, ROW)
rule("_prelu_kernel_backward", "...->...", X, X, ROW)
rule("hardtanh_backward softplus_backward", "...->...", X, X, 0.5, 1)
rule("leaky_relu_backward", "...->...", X, X, 0.1, False)
rule("elu_backward", "...->...", X, 1, 1, 1, False, X)

# New tensors.
rule("empty_like zeros_like ones_like", None, X)
rule("full_like", None, X, 3)
rule("new_empty new_zeros new_ones", None, X, [5], kernel=kernels.resized(1))
rule("new_full", None, X, [5], 3, kernel=kernels.resized(1))

# Products.
rule("mm.default", "mk,kn->mn", X, like(6, 5), linear="self mat2")
rule("bmm.default", "bmk,bkn->bmn", like(3, 4, 6), like(3, 6, 5), linear="self mat2")
rule("addmm.default", eq.biased("mn", "m_,_n"), like(5), X, like(6, 5))
rule("baddbmm.default", eq.biased("bmn", "bm_,b_n"), like(5), like(3, 4, 6), like(3, 6, 5))
rule("addmv", eq.biased("m", "m_,_"), like(4), X, ROW)
rule("mv", "mk,k->m", X, ROW, linear="self vec")
rule("dot", "k,k->", ROW, ROW, linear="self tensor")
rule(
    "matmul", lambda call: call["equation"], like(3, 4, 6), like(6, 5), "bmk,kn->bmn", linear="a b"
)

# Reductions.
rule("sum.default", eq.summed, X, linear="self")
rule("sum.dim_IntList", eq.summed, X, [1], linear="self")
rule("nansum", eq.summed, X, [1])
rule("mean.dim", eq.reduced, X, [1], linear="self")
rule("amax amin logsumexp var std var_mean std_mean", eq.reduced, X, [1])
rule("max.dim min.dim argmax argmin prod.dim_int any.dim all.dim", eq.reduced, X, 1)
rule("linalg_vector_norm", eq.reduced, X, 2, [1])

# Work along one dimension.
rule("_softmax _log_softmax", eq.along, X, 1, False)
rule("_safe_softmax cumprod logcumsumexp glu", eq.along, X, 1)
rule("glu_backward", eq.along, like(4, 3), X, 1)
rule("_softmax_backward_data _log_softmax_backward_data", eq.along, X, X, 1, torch.float32)
rule("cumsum", eq.along, X, 1, linear="self")
rule("sort", eq.along, X)
rule("topk", eq.along, X, 2)
rule("flip", eq.along, X, [1], linear="self")
rule("roll", eq.along, X, [2], [1], linear="self")
rule("cat", eq.along, [X, like(4, 3)], 1, linear="tensors")
rule("split.Tensor", eq.along, X, 4, 1, linear="self")
rule("split_with_sizes", eq.along, X, [4, 2], 1, linear="self")
rule("gather", eq.along, X, 1, ids(4, 3), linear="self")
rule("scatter.src scatter_add", eq.along, X, 1, ids(4, 1), like(4, 1), linear="self+src")
rule("index_select", eq.index_selected, X, 1, ids(3), linear="self")
rule("tril triu", "...__->...__", like(3, 4, 6), linear="self")
rule("constant_pad_nd", eq.padded, X, [1, 2], 3)

# Shapes.
VIEW: dict[str, Any] = {"linear": "self", "kernel": kernels.viewed}
rule("view.default _unsafe_view", eq.reshaped, X, [4, 2, 3], **VIEW)
rule("_reshape_alias", eq.reshaped, X, [24], [1], **VIEW)
rule("squeeze", eq.reshaped, like(4, 1, 6), **VIEW)
rule("unsqueeze", eq.reshaped, X, 1, **VIEW)
rule("expand", "...->...", like(4, 1), [3, 4, 6], linear="self", kernel=kernels.resized(1))
rule("t", eq.permuted, X, linear="self")
rule("transpose.int", eq.permuted, like(3, 4, 6), 0, 2, linear="self")
rule("permute", eq.permuted, like(3, 4, 6), [2, 0, 1], linear="self")
rule("slice.Tensor", eq.sliced, X, 1, 2, 5, linear="self")
rule("select.int", eq.reduced, X, 1, 2, linear="self")
rule("unbind.int", eq.reduced, like(4, 2), 1, linear="self")
rule("stack", eq.inserted, [X, X], 1, linear="tensors")
rule("view_as_real", "...->..._", COMPLEX)
rule("view_as_complex", "..._->...", like(4, 6, 2))
SPREAD: dict[str, Any] = {"linear": "grad_output", "kernel": kernels.resized(1)}
rule("slice_backward", eq.sliced, like(4, 3), [4, 6], 1, 2, 5, 1, **SPREAD)
rule("select_backward", eq.inserted, like(4), [4, 6], 1, 2, **SPREAD)

# Convolution and pooling.
IMAGE, FILTERS, FEATURES = like(3, 4, 6, 6), like(5, 4, 3, 3), like(3, 5, 4, 4)
GEOMETRY = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
rule("convolution", eq.convolved, IMAGE, FILTERS, None, *GEOMETRY)
GRADIENTS = FEATURES, IMAGE, FILTERS, None, *GEOMETRY, [True, True, False]
rule("convolution_backward", eq.convolved_backward, *GRADIENTS)
for n in (2, 3):
    POOL = "{0}->{0}".format("..." + "_" * n)
    FULL, HALF, WINDOW = like(3, 4, *[4] * n), like(3, 4, *[2] * n), [2] * n
    CHOSEN, STEPS = ids(*HALF.shape), (WINDOW, WINDOW, [0] * n)
    rule(f"max_pool{n}d_with_indices adaptive_max_pool{n}d", POOL, FULL, WINDOW)
    rule(f"avg_pool{n}d _adaptive_avg_pool{n}d", POOL, FULL, WINDOW)
    rule(f"max_pool{n}d_with_indices_backward", POOL, HALF, FULL, *STEPS, [1] * n, False, CHOSEN)
    rule(f"adaptive_max_pool{n}d_backward", POOL, HALF, FULL, CHOSEN)
    rule(f"avg_pool{n}d_backward", POOL, HALF, FULL, *STEPS, False, True, None)
    rule(f"_adaptive_avg_pool{n}d_backward", POOL, HALF, FULL)
PLANES, SPREAD_BACK = "...__->...__", kernels.resized(2)
rule("reflection_pad2d replication_pad2d", PLANES, FEATURES, [1, 1, 1, 1])
rule(
    "reflection_pad2d_backward replication_pad2d_backward", PLANES, IMAGE, like(3, 4, 4, 4), [1] * 4
)
for name, CORNERS in (("upsample_nearest2d", ()), ("upsample_bilinear2d", (False,))):
    rule(f"{name}.default", PLANES, IMAGE, [9, 9], *CORNERS)
    rule(f"{name}_backward", PLANES, IMAGE, [6, 6], [3, 4, 4, 4], *CORNERS, kernel=SPREAD_BACK)

# Layers.
STATISTIC = like(4, 1)
rule("native_layer_norm", eq.layer_normalized("...{},{}->...{}"), X, [6], ROW, ROW, 1e-5)
rule(
    "native_layer_norm_backward",
    eq.layer_normalized("...{},...{},...{},...{},{}->...{},{}"),
    *(X, X, [6], STATISTIC, STATISTIC, ROW, ROW, [True, True, True]),
)
GROUPED, GROUPS = (3, 4, 36, 2), like(3, 2)
rule(
    "native_group_norm",
    eq.batched("{},_,_->{},n_"),
    *(IMAGE, like(4), like(4), *GROUPED, 1e-5),
    kernel=kernels.counted(3),
)
rule(
    "native_group_norm_backward",
    eq.batched("{},{},n_,n_,_->{},_"),
    *(IMAGE, IMAGE, GROUPS, GROUPS, like(4), *GROUPED, [True, True, True]),
    kernel=kernels.counted(5),
)
rule("embedding", "vd,...->...d", X, ids(3, 5), linear="weight", kernel=kernels.looked_up)
rule("embedding_dense_backward", eq.embedded_backward, like(3, 5, 6), ids(3, 5), 4, -1, False)
HEADS = like(3, 4, 5, 6)
rule(
    "_scaled_dot_product_flash_attention_for_cpu",
    eq.attended("bh__,bh__,bh__,m->bh__,bh_"),
    *(HEADS, HEADS, HEADS),
)
rule(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    eq.attended("bh__,bh__,bh__,bh__,bh__,bh_,m->bh__"),
    *(HEADS, HEADS, HEADS, HEADS, HEADS, like(3, 4, 5), 0.0, False),
)

# Losses. A mean is decomposed first.
for name, SCORES, TARGET in (("nll_loss", X, ids(4)), ("nll_loss2d", IMAGE, ids(3, 6, 6))):
    rule(f"{name}_forward", eq.nll("n_*,n*,_->l,"), SCORES, TARGET, None, 2, -100)
    BACKWARD = like(), SCORES, TARGET, None, 1, -100, like()
    rule(f"{name}_backward", eq.nll("l,n_*,n*,_,->n_*"), *BACKWARD)
rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss", eq.elementwise_loss, X, X, 0)
rule("mse_loss_backward soft_margin_loss_backward", eq.elementwise_loss, X, X, X, 0)
rule("smooth_l1_loss_backward huber_loss_backward", eq.elementwise_loss, X, X, X, 0, 1.0)
rule("binary_cross_entropy", eq.elementwise_loss, X, X, ROW, 0)
rule("binary_cross_entropy_backward", eq.elementwise_loss, X, X, X, ROW, 0)
rule("binary_cross_entropy_with_logits", eq.elementwise_loss, X, X, ROW, ROW, 0)
