"""Tries a call on meta tensors. A route learns from it whether the call is valid, and strides."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from globaltensor._state.wrapper import Wrapper
from globaltensor._torch_private import without_torch_dispatch, without_torch_function
from globaltensor._values.box import Shape


class _Outline(NamedTuple):
    shape: Shape
    stride: Shape
    dtype: torch.dtype


def rehearsed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the result in meta tensors, or None if torch raises or a tensor is not global.

    Autocast ignores meta tensors, so all floating-point dtypes are taken as one.
    """
    try:
        return _rehearsed(
            function, *map(_outline, args), **{k: _outline(kwargs[k]) for k in kwargs}
        )
    except Exception:
        return None


def _outline(value: Any) -> Any:
    if isinstance(value, Wrapper):
        spec = value._state.spec
        dtype = torch.float32 if spec.dtype.is_floating_point else spec.dtype
        return _Outline(spec.shape, spec.stride, dtype)
    if isinstance(value, torch.Tensor):
        raise TypeError
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else value


@lru_cache(maxsize=1024, typed=True)
def _rehearsed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def meta(x: Any) -> Any:
        is_tensor = isinstance(x, _Outline)
        return (
            torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device="meta") if is_tensor else x
        )

    with without_torch_function(), without_torch_dispatch():
        return function(*map(meta, args), **{name: meta(x) for name, x in kwargs.items()})
