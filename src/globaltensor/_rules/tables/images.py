"""Convolution and pooling."""

import torch

from globaltensor._rules import equations
from globaltensor._rules.call import ids, like
from globaltensor._rules.rule import Rule

aten = torch.ops.aten
IMAGE, FILTERS, FEATURES = like(3, 4, 6, 6), like(5, 4, 3, 3), like(3, 5, 4, 4)
# Stride, padding and dilation; then whether it is transposed, output padding and groups.
STEPS = [1, 1], [0, 0], [1, 1]
PLAIN, TRANSPOSED, GROUPED = (False, [0, 0], 1), (True, [0, 0], 1), (False, [0, 0], 2)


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
    Rule(
        aten.convolution,
        equations.convolution,
        examples=[
            (IMAGE, FILTERS, None, *STEPS, *PLAIN),
            (IMAGE, FILTERS, like(5), *STEPS, *PLAIN),
            (FEATURES, FILTERS, None, *STEPS, *TRANSPOSED),
            (IMAGE, like(6, 2, 3, 3), like(6), *STEPS, *GROUPED),
        ],
    ),
    Rule(
        aten.convolution_backward,
        equations.convolution_backward,
        examples=[
            (FEATURES, IMAGE, FILTERS, None, *STEPS, *PLAIN, [True, True, False]),
            (FEATURES, IMAGE, FILTERS, [5], *STEPS, *PLAIN, [True, True, True]),
            (IMAGE, FEATURES, FILTERS, None, *STEPS, *TRANSPOSED, [True, True, False]),
            (like(3, 6, 4, 4), IMAGE, like(6, 2, 3, 3), [6], *STEPS, *GROUPED, [True] * 3),
        ],
    ),
    *_pooling(2),
    *_pooling(3),
]
