"""Padding, resizing and rearranging of signals, images and volumes, each by itself."""

import torch

from globaltensor._rules.call import like
from globaltensor._rules.kernels import with_piece_shape
from globaltensor._rules.rule import Rule

aten = torch.ops.aten
# By the number of dimensions in space: the ways to interpolate that ask how corners align.
_SMOOTH = {
    1: ["upsample_linear1d"],
    2: ["upsample_bilinear2d", "upsample_bicubic2d"],
    3: ["upsample_trilinear3d"],
}


def _padding_and_resizing(n: int) -> list[Rule]:
    equation = f"...{'_' * n}->...{'_' * n}"
    small, large, size = like(3, 4, *[2] * n), like(3, 4, *[4] * n), [4] * n
    rules = []
    for name in f"reflection_pad{n}d", f"replication_pad{n}d":
        forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        rules.append(Rule(forward, equation, examples=[(small, [1, 1] * n)]))
        rules.append(Rule(backward, equation, examples=[(large, small, [1, 1] * n)]))
    for name in f"upsample_nearest{n}d", f"_upsample_nearest_exact{n}d", *_SMOOTH[n]:
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward")
        corners = [False] * (name in _SMOOTH[n])
        rules.append(Rule(forward, equation, examples=[(small, size, *corners)]))
        example = large, size, list(small.shape), *corners
        rules.append(Rule(backward, equation, kernel=with_piece_shape(2), examples=[example]))
    return rules


IMAGE, GRID = like(3, 4, 6, 6), like(3, 6, 6, 2)
# The window, the dilation, the padding and the stride.
PATCHES = [2, 2], [1, 1], [0, 0], [2, 2]

RULES = [
    *(rule for n in _SMOOTH for rule in _padding_and_resizing(n)),
    Rule([aten.pixel_shuffle, aten.pixel_unshuffle], "...___->...___", examples=[(IMAGE, 2)]),
    Rule(aten.im2col, "...___->...__", examples=[(IMAGE, *PATCHES)]),
    Rule(aten.col2im, "...__->...___", examples=[(like(3, 8, 9), [6, 6], *PATCHES)]),
    Rule(aten.grid_sampler_2d, "n___->n___", examples=[(IMAGE, GRID, 0, 0, False)]),
    Rule(
        aten.grid_sampler_2d_backward,
        "n___->n___",
        examples=[(IMAGE, IMAGE, GRID, 0, 0, False, [True, True])],
    ),
]
