"""Factories that take after a tensor or a class: ``*_like``, ``new_*`` and ``Tensor(...)``."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from numbers import Integral
from typing import Any

import torch

from globaltensor._state.wrapper import Wrapper
from globaltensor._tensor.calls import adopt
from globaltensor._tensor.creation import Options, copy_of, filled, made_global, uninitialised
from globaltensor._tensor.mode_state import innermost
from globaltensor._torch_private import without_torch_function
from globaltensor._values.arguments import operands
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import Placement


def made_like(
    cls: type[Wrapper], function: Any, template: Any, args: Sequence[Any], options: Options
) -> Any:
    """Call one of torch's ``*_like`` or ``new_*``, with ``placement`` and ``sbp`` as options."""
    own = Layout(template.placement, template.sbp) if getattr(template, "is_global", 0) else None
    placement, sbp, options = _taken_from(options, may_default=own is None)
    if (placement is None and sbp is None) or not isinstance(template, torch.Tensor):
        result = function(template, *args, **options)
        return adopt(cls._local_class, result, operands([template], options))
    placement = own.placement if own and placement is None else placement
    if function is torch.Tensor.new_tensor:
        options = {"dtype": template.dtype, **options}
        data = args or [options.pop("data")]
        if own and sbp is None and isinstance(placement, Placement):
            return _from_data_under(cls, Layout(placement, own.sbp), data, options)
        return made_global(cls, copy_of, data, options, placement, sbp)
    with without_torch_function():
        outline = torch.empty_strided(
            template.shape, template.stride(), dtype=template.dtype, device="meta"
        )
        make = update_wrapper(partial(function, outline), function)
        ndim = make(*args, **{**options, "device": "meta"}).ndim
    sbp = own.inherited_by(ndim).sbp if own and sbp is None else sbp
    piece_of = _piece_maker(function.__name__, args, options)
    return made_global(cls, make, args, options, placement, sbp, piece_of)


def _from_data_under(cls: type[Wrapper], layout: Layout, data: Any, options: Options) -> Any:
    """Which splits the result can inherit is known only once the data has been read."""
    whole = replicated(layout.placement)
    made: Any = made_global(cls, copy_of, data, options, whole.placement, whole.sbp)
    kept = made.detach().to_global(sbp=layout.inherited_by(made.ndim).sbp)
    return kept.requires_grad_(made.requires_grad)


def _piece_maker(name: str, args: Sequence[Any], options: Options) -> Any:
    """Random numbers have none, as they are drawn whole."""
    match name.removeprefix("new_").removesuffix("_like"):
        case "empty":
            return uninitialised
        case "zeros":
            return filled(0)
        case "ones":
            return filled(1)
        case "full":
            return filled(options["fill_value"] if "fill_value" in options else args[-1])
    return None


def constructed(
    cls: type[Wrapper],
    construct_local: Callable[..., Any],
    dtype: torch.dtype | None,
    args: Sequence[Any],
    options: Options,
) -> Any:
    """Serve ``Tensor(...)``, or ``FloatTensor(...)`` and its kin, which have a ``dtype``."""
    given: Any = args[0] if len(args) == 1 else None
    placement, sbp, options = _taken_from(options, may_default=not torch.is_tensor(given))
    if placement is None and sbp is None:
        if not isinstance(given, torch.Tensor) or options:
            return construct_local(*args, **options)
        cast = given.to(dtype or given.dtype)
        return cast.view_as(cast) if isinstance(cast, Wrapper) else construct_local(cast)
    if "dtype" in options:
        raise TypeError("A tensor's class takes no dtype. Use tensor(data, dtype=...) or empty.")
    options = {**options, "dtype": dtype or torch.get_default_dtype()}
    if isinstance(given, torch.Tensor):
        piece = adopt(cls._local_class, given.detach().to(**options), [])
        return piece.to_global(placement, sbp, copy=True)
    if isinstance(given, torch.Size) or all(isinstance(size, Integral) for size in args):
        return made_global(cls, torch.empty, args or [0], options, placement, sbp, uninitialised)
    if len(args) > 1:
        raise TypeError("A tensor's class takes sizes, or one argument with the data.")
    return made_global(cls, copy_of, args, options, placement, sbp)


def _taken_from(options: Options, may_default: bool) -> tuple[Any, Any, Options]:
    """Return the placement, the sbp and the other options."""
    others, mode = dict(options), innermost.mode
    placement, sbp = others.pop("placement", None), others.pop("sbp", None)
    is_left_open = may_default and placement is None and sbp is None
    if is_left_open and mode.layout and mode.covers_local_templates:
        device = others.pop("device", None) or mode.layout.placement.type
        placement, sbp = mode.layout.with_type(torch.device(device).type)[:2]
    return placement, sbp, others
