"""Convolution and pooling."""

from typing import Any

import torch

from globaltensor._rules import equations
from globaltensor._rules.call import Call, ids, like
from globaltensor._rules.notation import Signature
from globaltensor._rules.rule import Pieces, Rule
from globaltensor._torch_private import Operator
from globaltensor._values.sbp import split

aten = torch.ops.aten
IMAGE, FILTERS, FEATURES = like(3, 4, 6, 6), like(5, 4, 3, 3), like(3, 5, 4, 4)
# Stride, padding and dilation; then whether it is transposed, output padding and groups.
STEPS = [1, 1], [0, 0], [1, 1]
PLAIN, TRANSPOSED, GROUPED = (False, [0, 0], 1), (True, [0, 0], 1), (False, [0, 0], 2)
DEPTHWISE = False, [0, 0], 4


class ConvolutionRule(Rule):
    def signatures(self, call: Call) -> list[Signature]:
        """Channels must be cut between groups. Any cut is, if each group has one in and one out."""
        found, groups = super().signatures(call), call["groups"]
        if groups == 1 or call["weight"].shape[:2] == (groups, 1):
            return found
        return [x._replace(granule=groups) if split(1) in x.inputs else x for x in found]


def _with_own_groups(pieces: Pieces, op: Operator, *args: Any) -> Any:
    given, (weight, groups) = list(args), (1, 8) if op is aten.convolution.default else (2, 9)
    if args[groups] > 1 and (rows := pieces.input_shapes[weight][0]):
        given[groups] = args[groups] * len(args[weight]) // rows
    if op is aten.convolution_backward.default and args[3]:
        given[3] = [args[0].shape[1]]  # the shape of the bias
    return op(*given)


def _pooling(n: int) -> list[Rule]:
    equation = f"...{'_' * n}->...{'_' * n}"
    full, half, window = like(3, 4, *[4] * n), like(3, 4, *[2] * n), [2] * n
    chosen, steps = ids(*half.shape), (window, window, [0] * n)
    examples = {
        f"max_pool{n}d_with_indices": (full, window),
        f"adaptive_max_pool{n}d": (full, window),
        f"avg_pool{n}d": (full, window),
        f"_adaptive_avg_pool{n}d": (full, window),
        f"max_pool{n}d_with_indices_backward": (half, full, *steps, [1] * n, False, chosen),
        f"adaptive_max_pool{n}d_backward": (half, full, chosen),
        f"avg_pool{n}d_backward": (half, full, *steps, False, True, None),
        f"_adaptive_avg_pool{n}d_backward": (half, full),
    }
    return [Rule(getattr(aten, name), equation, examples=[x]) for name, x in examples.items()]


RULES = [
    ConvolutionRule(
        aten.convolution,
        equations.convolution,
        kernel=_with_own_groups,
        examples=[
            (IMAGE, FILTERS, None, *STEPS, *PLAIN),
            (IMAGE, FILTERS, like(5), *STEPS, *PLAIN),
            (FEATURES, FILTERS, None, *STEPS, *TRANSPOSED),
            (IMAGE, like(6, 2, 3, 3), like(6), *STEPS, *GROUPED),
            (IMAGE, like(4, 1, 3, 3), like(4), *STEPS, *DEPTHWISE),
        ],
    ),
    ConvolutionRule(
        aten.convolution_backward,
        equations.convolution_backward,
        kernel=_with_own_groups,
        examples=[
            (FEATURES, IMAGE, FILTERS, None, *STEPS, *PLAIN, [True, True, False]),
            (FEATURES, IMAGE, FILTERS, [5], *STEPS, *PLAIN, [True, True, True]),
            (IMAGE, FEATURES, FILTERS, None, *STEPS, *TRANSPOSED, [True, True, False]),
            (like(3, 6, 4, 4), IMAGE, like(6, 2, 3, 3), [6], *STEPS, *GROUPED, [True] * 3),
            (like(3, 4, 4, 4), IMAGE, like(4, 1, 3, 3), [4], *STEPS, *DEPTHWISE, [True] * 3),
        ],
    ),
    *_pooling(2),
    *_pooling(3),
]
